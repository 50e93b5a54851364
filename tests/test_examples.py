"""Every example runs, on tiny models."""

import json
import re
import runpy
import shutil

import pytest
import torch
import transformers
from conftest import ROOT, save_classifier, save_lm

import train


@pytest.fixture
def replacements(tmp_path, monkeypatch):
    """Tiny models in folders named like the hub's. The classifier is trained to like the word "good"."""
    monkeypatch.chdir(tmp_path)
    name = save_classifier(train.DEFAULTS["reward_model"][1])
    words = transformers.AutoTokenizer.from_pretrained(name)
    config = transformers.AutoConfig.from_pretrained(name, initializer_range=0.1)
    classifier = transformers.BertForSequenceClassification(config).eval()
    optimizer = torch.optim.Adam(classifier.parameters(), lr=3e-3)
    for step in range(300):
        ids = torch.randint(len(words), (32, 5 + step % 20))
        good = (ids == words.vocab["good"]).sum(1).clamp(max=4).float()
        optimizer.zero_grad()
        (classifier(ids).logits[:, 1] - (2 * good - 3)).square().mean().backward()
        optimizer.step()
    classifier.save_pretrained(name)
    words.save_pretrained(save_lm(train.DEFAULTS["model"][1], vocab_size=len(words), n_embd=256))


def test_minimal_learns_with_the_stage_files_alone(replacements, tmp_path, parts, capsys):
    (tmp_path / "examples").mkdir()
    shutil.copy(parts["data"], tmp_path / "prompts.txt")
    source = (ROOT / "examples/minimal.py").read_text("utf-8")
    assert not re.search(r"(import|from) (run|train)\b", source)
    runpy.run_path(shutil.copy(ROOT / "examples/minimal.py", tmp_path / "examples"))
    last_line = capsys.readouterr().out.splitlines()[-1]
    before, after = map(int, re.fullmatch(r"positive: (\d+)% -> (\d+)%", last_line).groups())
    assert before < 30 and after > 70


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
