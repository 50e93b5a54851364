"""What each release promised: its run folders open, and its names and presets stay.

`release_1/` was written by commit 6ffcf8d, `release_2/` by 964eb72 and `release_3/` by 769c8bc, from the same tiny
models. Each holds a run that finished, the same run stopped after step 2 of 4, the names and parameters of its modules
(`*` marks a keyword, `=` a default, `...` any number), and what its presets resolve to. The third also has the flags of
every script.
"""

import argparse
import functools
import inspect
import json
import pkgutil
import shutil
import sys
import types

import pytest
import torch
from conftest import ROOT, fails, metrics_of, read_json, save_classifier, save_lm
from safetensors.torch import load_file

import model
import plot
import train


@pytest.fixture(params=["release_1", "release_2", "release_3"])
def release(request, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests" / request.param, tmp_path / "release")
    runs = shutil.ignore_patterns("stopped", "finished", "names.json", "presets.json")
    shutil.copytree(ROOT / "tests/release_1", folder, ignore=runs, dirs_exist_ok=True)
    monkeypatch.chdir(folder)  # the runs name their models by relative paths
    return folder


def assert_same_run(resumed, finished):
    for ours, theirs in zip(metrics_of(resumed), metrics_of(finished), strict=True):
        for name, value in theirs.items():
            assert ours[name] == (None if value is None else pytest.approx(value, rel=1e-3, abs=1e-4)), name
    ours, theirs = (load_file(folder / "model/model.safetensors") for folder in (resumed, finished))
    assert ours.keys() == theirs.keys()
    # Another processor rounds differently. A single wrong step moves the average weight by about 1e-4.
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs().mean() < 1e-6


def test_a_stopped_run_resumes_to_the_same_weights(release, no_pictures):
    train.main(["--resume", "stopped"])
    assert_same_run(release / "stopped", release / "finished")


@pytest.mark.slow
def test_from_python_too(release, no_pictures):
    train.train(train.Settings(resume="stopped"))
    assert_same_run(release / "stopped", release / "finished")


@pytest.mark.slow
def test_a_run_without_a_checkpoint_starts_over_as_it_began(release, no_pictures):
    (release / "stopped/checkpoint.pt").unlink()
    train.main(["--resume", "stopped"])
    assert_same_run(release / "stopped", release / "finished")


def test_a_finished_run_opens(release, monkeypatch, capsys):
    train.main(["--resume", "finished"])
    monkeypatch.setattr("sys.argv", ["model.py", "finished", "This film"])
    model.main()
    printed = capsys.readouterr().out
    assert "already complete" in printed and "[neutral] This film" in printed


@pytest.mark.slow
def test_both_runs_are_plotted(release, monkeypatch):
    for runs in (["finished"], ["stopped"], ["finished", "stopped"]):
        monkeypatch.setattr("sys.argv", ["plot.py", *runs])
        plot.main()
    pictures = sorted(path.name for path in release.rglob("*.png"))
    assert pictures == ["compare.png", "rewards.png", "tokens.png", "training.png", "training.png"]


def test_every_name_and_signature_still_works(release):
    for path, parameters in read_json(release / "names.json").items():
        found = pkgutil.resolve_name(path)
        if parameters is None or "..." in parameters:
            continue
        signature, old = inspect.signature(found), parameters.split()
        if old[:1] == ["self"]:  # which no caller names
            signature, old = inspect.signature(functools.partial(found, None)), old[1:]
        required = [word.lstrip("*") for word in old if not word.endswith("=")]
        signature.bind(**dict.fromkeys(required))
        signature.bind(**dict.fromkeys(word.strip("*=") for word in old))
        positional = [word.strip("=") for word in old if not word.startswith("*")]
        assert list(signature.bind_partial(*positional).arguments) == positional, path


@pytest.mark.parametrize("path, flags", read_json(ROOT / "tests/release_3/flags.json").items(), ids=lambda x: x[:24])
def test_every_script_keeps_its_flags_and_requires_no_more(script, monkeypatch, path, flags):
    def stop(parser, *args):
        raise SystemExit(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
    with pytest.raises(SystemExit) as stopped:
        script(path)
    actions = {name: x for x in stopped.value.code._actions for name in x.option_strings or [x.dest]}
    assert {flag.strip("=") for flag in flags.split()} <= actions.keys()
    assert {name for name, action in actions.items() if action.required} <= set(flags.split())


def test_a_preset_keeps_its_settings(release, request):
    for preset, values in read_json(release / "presets.json").items():
        settings = train.parse(["--preset", preset])
        if preset == "notebook" and "release_2" in request.node.name:  # its fault: the notebook centres nothing
            del values["raw_rewards"]
        for name, value in values.items():
            value = tuple(value) if isinstance(value, list) else float(value) if value == "inf" else value
            assert getattr(settings, name) == value, (preset, name)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda saved: saved["policy"].pop("value_head.weight"),
        lambda saved: saved["policy"].update(other=torch.zeros(1)),
        lambda saved: saved["policy"].update(mean=torch.zeros(1)),
        lambda saved: saved["optimizer"]["param_groups"][0]["params"].pop(),
        lambda saved: saved.pop("optimizer"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_refused(release, spoil):
    saved = torch.load("stopped/checkpoint.pt")
    spoil(saved)
    torch.save(saved, "stopped/checkpoint.pt")
    assert "doesn't fit" in fails("--resume", "stopped")
    assert len(metrics_of(release / "stopped")) == 2


@pytest.mark.parametrize("release", ["release_1"], indirect=True)
def test_a_setting_that_an_old_config_lacks_takes_the_old_behaviour(release, monkeypatch, no_pictures):
    config = read_json(release / "stopped/config.json")
    del config["lam"]
    (release / "stopped/config.json").write_text(json.dumps(config))
    monkeypatch.setattr(train.Settings.__dataclass_fields__["lam"], "default", 0.1)
    train.main(["--resume", "stopped"])
    assert_same_run(release / "stopped", release / "finished")


@pytest.mark.parametrize("release", ["release_2", "release_3"], indirect=True)
@pytest.mark.parametrize("name", ["model", "reward_model"])
@pytest.mark.slow
def test_a_model_may_have_moved_if_its_weights_are_the_same(release, no_pictures, name):
    flag = "--" + name.replace("_", "-")
    shutil.move(read_json(release / "stopped/config.json")[name], "moved")
    other = save_lm("other", n_layer=1) if name == "model" else save_classifier("other", logits=[0.0, 1.0])
    assert "have changed" in fails("--resume", "stopped", flag, other)
    train.main(["--resume", "stopped", flag, "moved"])
    assert_same_run(release / "stopped", release / "finished")


def test_python_may_no_more_change_a_setting_than_a_flag_may(release):
    with pytest.raises(ValueError, match="can't resume with --lr 0.05"):
        train.train(train.Settings(resume="stopped", lr=0.05))
    assert len(metrics_of(release / "stopped")) == 2


@pytest.mark.parametrize("recall_weight", [0, 0.2])
def test_a_copy_of_the_released_train_py_still_trains_alike(parts, monkeypatch, recall_weight):
    monkeypatch.setitem(sys.modules, "theirs", theirs := types.ModuleType("theirs"))
    exec((ROOT / "tests/release_2/train.py.txt").read_text("utf-8"), vars(theirs))
    settings = train.Settings(**parts | dict(minibatch_size=2, task_tokens=[4, 6, 5], recall_weight=recall_weight))
    old, new = theirs.load(settings)[0], train.load(settings)[0]
    for step in (1, 2):
        assert old.step(step)[1] == pytest.approx(new.step(step)[1], abs=1e-3, nan_ok=not recall_weight)
    assert old.evaluate("after")["figures"]["neutral"] == pytest.approx(
        new.evaluate("after")["figures"]["neutral"], 1e-3
    )
