"""examples/lab.ipynb."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch
from conftest import ROOT

CELLS = [cell for cell in json.loads((ROOT / "examples/lab.ipynb").read_bytes())["cells"] if "outputs" in cell]


def test_the_notebook_runs(parts, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    pictures = []
    names = {"display": lambda bundle, raw: pictures.append(bundle["image/png"])}
    for cell in CELLS:
        exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", []):
            names["PIECES"] = {name: parts[name] for name in ("model", "reward_model", "data")}
            names["PLAIN_STEPS"] = names["CONTROL_STEPS"] = 2
        if "ppo.whiten" in "".join(cell["source"]):  # its step by hand is the trainer's
            by_hand = names["advantages"], names["returns"]
            torch.testing.assert_close(by_hand, names["trainer"].estimate(names["batch"]))
    assert len(pictures) >= 3 and all(picture.startswith(b"\x89PNG") for picture in pictures)


def test_the_notebook_holds_the_outputs_of_one_clean_run():
    outputs = [output for cell in CELLS for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in CELLS] == list(range(1, len(CELLS) + 1))
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    assert not any(output["output_type"] == "error" for output in outputs)


@pytest.mark.parametrize("uploaded", [True, False])
def test_the_notebook_finds_its_folder_on_colab_and_again_after_a_restart(tmp_path, monkeypatch, uploaded):
    def command(words, check):
        commands.append(words[1])
        if words[0] == "git":
            words[-1].mkdir()  # which fails, as git does, if it is there
            (words[-1] / "ppo.py").touch()

    def first_cell():
        monkeypatch.chdir(tmp_path)
        exec("".join(CELLS[0]["source"]).replace('REPOSITORY = ""', 'REPOSITORY = "somewhere"'), {})

    commands = []
    monkeypatch.setattr(subprocess, "run", command)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if uploaded:
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine/ppo.py").touch()
    with monkeypatch.context() as old, pytest.raises(SystemExit, match="restart the runtime"):
        old.setitem(sys.modules, "pyarrow", types.SimpleNamespace(__version__="1.0"))
        first_cell()
    first_cell()
    assert os.path.exists("ppo.py") and commands.count("clone") == (not uploaded)
    assert json.loads((ROOT / "examples/lab.ipynb").read_bytes())["metadata"]["accelerator"] == "GPU"
