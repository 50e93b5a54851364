"""What a learner meets when changing the code, or calling it from Python."""

import shutil

import pytest
import torch
from conftest import fails, metrics_of, read_json
from torch.testing import assert_close

import data
import model
import plot
import ppo
import reward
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


def test_a_run_that_failed_before_its_first_step_frees_its_folder(tmp_path, flags, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError):
        patch.setattr(ppo, "gae", bug)
        train.main(flags(out=tmp_path))
    train.main(flags(out=tmp_path, seed=5))
    assert read_json(tmp_path / "config.json")["seed"] == 5 and len(metrics_of(tmp_path)) == 2


def test_someone_elses_config_is_not_taken_for_a_failed_run(tmp_path, flags):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "choose another --out" in fails(*flags(out=tmp_path))
    assert read_json(tmp_path / "config.json") == {"model_type": "gpt2"}


def test_runs_from_before_and_after_an_edit_are_two_curves(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("before", "after"):
        shutil.copytree(finished, name)
    figures, compare = [], plot.compare_figure
    monkeypatch.setattr(plot, "compare_figure", lambda runs: figures.append(compare(runs)) or figures[0])
    monkeypatch.setattr("sys.argv", ["plot.py", "before", "after"])
    plot.main()
    assert [text.get_text() for text in figures[0].legends[0].texts] == ["before (1 seed)", "after (1 seed)"]


def test_a_preset_works_from_python():
    assert train.Settings(preset="notebook") == train.parse(["--preset", "notebook"]) != train.Settings()
    default_steps = train.Settings().steps
    assert train.Settings(preset="notebook", steps=default_steps).steps == default_steps != 160


def test_lists_and_paths_work_from_python(tmp_path):
    s = train.Settings(tasks=["negative", "positive"], kl_weights=[1, 2], out=tmp_path)
    assert s == train.parse(["--tasks", "negative,positive", "--kl-weights", "1,2", "--out", str(tmp_path)])


def test_a_reward_can_be_a_plain_function(parts, tmp_path):
    def length(completions, **_):
        return [len(text) for text in completions]

    options = parts | dict(reward_model=None, reward=length, tasks=["long"])
    t = train.load(train.Settings(**options))[0]
    batch, _ = t.step(1)
    assert batch.scores[:, -1].tolist() == [len(sample["response"]) for sample in t.describe(batch)]
    folder = train.train(train.Settings(**options, out=tmp_path))
    assert read_json(folder / "config.json")["reward"] == "<length>"


def test_a_trainer_is_calibrated_when_it_is_made(trainer):
    fresh, calibrated = trainer(), trainer()
    calibrated.calibrate()
    assert fresh.policy.mean.any() and fresh.step(1)[1] == calibrated.step(1)[1]


def test_a_presets_weights_follow_the_task_names():
    s = train.parse(["--preset", "neutral", "--tasks", "neutral,positive"])
    assert (s.kl_weights, s.task_weights) == ((0.25, 1), (2, 0.5))


def test_a_presets_kl_target_can_be_switched_off(trainer):
    t = trainer(preset="notebook", min_chars=0, kl_target=0)
    t.step(1)
    assert t.kl_coef == 0.2


def test_the_update_ignores_old_gradients():
    def weight_after(old_gradient):
        weight, zeros, ones = torch.zeros(1, 1, requires_grad=True), torch.zeros(1, 1), torch.ones(1, 1)
        weight.grad = old_gradient
        optimizer = torch.optim.SGD([weight], lr=1)
        ppo.update(lambda _: (weight, zeros, zeros.sum()), optimizer, zeros, zeros, ones, zeros, ones, minibatch_size=1)
        return weight.detach()

    assert_close(weight_after(torch.full((1, 1), 9.0)), weight_after(None))
