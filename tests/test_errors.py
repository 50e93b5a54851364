"""Bad input gets one line that names its real cause, and a bug keeps its traceback."""

import json

import pytest
import torch
from conftest import fails, read_json, save_classifier

import data
import model
import plot
import ppo
import reward
import run
import train

pytestmark = pytest.mark.usefixtures("no_pictures")


def bug(*args, **keywords):
    raise ValueError("my own mistake")


@pytest.mark.parametrize(
    "owner, name",
    [
        (ppo, "gae"),
        (reward, "task_reward"),
        (reward, "load_classifier"),
        (data, "make_prompts"),
        (data, "read_file"),
        (model, "load_lm"),
        (model.Policy, "export"),
    ],
)
def test_a_bug_keeps_its_traceback(tmp_path, flags, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(ValueError, match="^my own mistake$"):
        train.main(flags(out=tmp_path))


def test_a_bug_keeps_its_traceback_in_a_file_run_alone(parts, finished, monkeypatch):
    for module, name, args in (
        (data, "make_prompts", [parts["data"], "--model", parts["model"]]),
        (model, "load_lm", [str(finished), "This"]),
        (reward, "load_classifier", ["good", "--reward-model", parts["reward_model"]]),
        (plot, "draw_run", [str(finished)]),
    ):
        monkeypatch.setattr("sys.argv", ["file.py", *args])
        monkeypatch.setattr(module, name, bug)
        with pytest.raises(ValueError, match="^my own mistake$"):
            module.main()


@pytest.mark.parametrize(
    "changes", [dict(lr=-1), dict(tasks=["happy"]), dict(min_chars=99), dict(response_tokens=2000)]
)
def test_a_refusal_is_a_value_error(parts, changes):
    with pytest.raises(ValueError, match="--"):
        train.load(train.Settings(**parts | changes))


@pytest.mark.parametrize(
    "source, line",
    [("import json\n\njson.loads('{')", 3), ("import json\ndef g():\n    json.loads('{')\ndef f(**_):\n    g()", 3)],
)
def test_an_error_in_a_reward_file_has_its_line(flags, tmp_path, source, line):
    (tmp_path / "mine.py").write_text(source)
    message = fails(*flags(reward=f"{tmp_path}/mine.py:f", out=tmp_path / "run"))
    assert "mine.py:f" in message and f"line {line}: JSONDecodeError" in message


@pytest.mark.parametrize("where", [(model, "load_lm"), (reward, "load_classifier"), (model, "centre_output_layer")])
def test_out_of_memory_while_loading_does_not_blame_the_minibatch(flags, monkeypatch, where):
    def exhaust(*args):
        raise MemoryError

    monkeypatch.setattr(*where, exhaust)
    assert "while loading: free some, or use a smaller --model" in fails(*flags())


def test_a_folder_that_is_no_model_is_not_blamed_on_the_hub(flags, finished, tmp_path):
    assert fails(*flags(model=tmp_path / "typo")).endswith("there is no such file or folder")
    assert fails(*flags(model=finished)).endswith(f"its model is {finished / 'model'}")


def test_an_adapter_is_named(flags, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "LoRA adapter" in fails(*flags(model=tmp_path)) and "LoRA adapter" in fails(*flags(reward_model=tmp_path))


def test_a_reward_model_whose_config_omits_its_labels(flags, tmp_path):
    save_classifier(tmp_path, labels=["reward"])
    config = {key: x for key, x in read_json(tmp_path / "config.json").items() if "label" not in key}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "num_labels" in fails(*flags(reward_model=tmp_path))


def test_an_error_of_nccl_shows_its_cause():
    with pytest.raises(SystemExit, match="NCCL error: Duplicate GPU detected"), run.command_line():
        raise torch.distributed.DistBackendError("NCCL error:\nDuplicate GPU detected")


@pytest.mark.parametrize(
    "flag, line", [("--data", "error: too few"), ("--min-chars", "error: too few: lower --min-chars")]
)
def test_a_script_advises_only_flags_that_it_has(flag, line):
    parser = run.Parser()
    parser.add_argument(flag)
    with pytest.raises(SystemExit) as stop, run.command_line(parser):
        raise run.Refusal("too few: lower --min-chars")
    assert stop.value.code == line


@pytest.mark.parametrize(
    "changes, cause",
    [
        (dict(tasks="happy"), "unknown task 'happy'"),
        (dict(tasks="positive,positive"), "distinct"),
        (dict(tasks="positive,"), "--tasks"),
        (dict(steps=-1), "--steps must be a number at least 0"),
        (dict(steps="many"), "--steps"),
        (dict(lr="nan"), "--lr"),
        (dict(kl_coef="inf"), "--kl-coef"),
        (dict(clip=0), "--clip"),
        (dict(algo="dpo"), "--algo"),
        (dict(algo="grpo", group_size=5), "multiple"),
        (dict(no_control=True), "single task"),
        (dict(task_weights="1,2"), "--task-weights"),
        (dict(device="abacus"), "--device"),
        (dict(data="missing.txt"), "missing.txt"),
        (dict(min_chars=500), "0 distinct prompts"),
        (dict(model="nobody/nothing"), "--model nobody/nothing"),
        (dict(model="lvwerra/gpt2-imdb"), "--model lvwerra/gpt2-imdb"),  # given by name, so never replaced
        (dict(reward="missing.py:f"), "missing.py"),
        (dict(reward="f"), "FILE.py:FUNCTION"),
        (dict(response_tokens=1100), "limit of 1024"),
        (dict(resume="nowhere"), "no run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, flags, changes, cause):
    assert cause in fails(*flags(out=tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), MemoryError(), None])
def test_out_of_memory_names_the_flag(tmp_path, flags, monkeypatch, error):
    def exhaust(*args, **options):
        raise error or torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(train.ppo, "update", exhaust)
    assert "lower --minibatch-size" in fails(*flags(out=tmp_path))
