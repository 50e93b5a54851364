"""A message names its real cause, and its advice works."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import fails, metrics_of, read_json, save_classifier

import model
import plot
import reward
import run
import train


def test_a_run_says_what_it_is_made_of(flags, parts, tmp_path, capsys, no_pictures):
    train.main(flags(out=tmp_path, steps=0))
    assert capsys.readouterr().out.splitlines()[:5] == [
        "device    cpu, fp32",
        f"model     {parts['model']}",
        f"reward    {parts['reward_model']}",
        f"data      {parts['data']} (29 training prompts, 29 distinct)",
        f"folder    {tmp_path}",
    ]


@pytest.mark.parametrize("responses, warned", [(["", " \n", "Good", "Bad"], True), (["", *"abcdefghi"], False)])
def test_the_report_warns_of_a_policy_that_says_nothing(finished, capsys, responses, warned):
    figures = {"positive": read_json(finished / "eval.json")["after"]["positive"] | {"distinct_2": None}}
    samples = [dict(task="positive", prompt=" My", response=response, reward=0.0) for response in responses]
    run.report(finished, figures, figures, samples)
    assert re.findall("Warning: .* empty", capsys.readouterr().out) == warned * [
        "Warning: 50% of the positive responses are empty"
    ]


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


def test_the_picture_of_one_run_goes_where_out_says(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["plot.py", str(finished), "--out", str(tmp_path / "mine")])
    plot.main()
    assert capsys.readouterr().out == f"{tmp_path / 'mine.png'}\n"
    assert (tmp_path / "mine.png").read_bytes().startswith(b"\x89PNG")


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


def test_training_in_a_thread(parts, finished, tmp_path, no_pictures):
    with ThreadPoolExecutor() as pool:
        pool.submit(train.train, train.Settings(**parts, out=tmp_path)).result()
    assert metrics_of(tmp_path) == metrics_of(finished)
