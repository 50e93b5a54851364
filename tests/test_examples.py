"""Every example runs, on tiny models."""

import json
import os
import re
import subprocess
import sys
import types

import pytest
import torch
import transformers
from conftest import ROOT, run_page, save_chat_lm, save_classifier, save_lm, save_word_lm
from torch.testing import assert_close

import model
import ppo
import reward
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


def test_minimal_learns_with_nothing_of_ours(replacements, capsys):
    source = (ROOT / "examples/minimal.py").read_text("utf-8")
    assert set(re.findall(r"^(?:import|from) (\w+)", source, re.M)) == {"copy", "torch", "transformers"}
    exec(source, names := {})  # as when it is pasted into a notebook
    last_line = capsys.readouterr().out.splitlines()[-1]
    before, after = map(int, re.fullmatch(r"positive: (\d+)% -> (\d+)%", last_line).groups())
    assert after > before + 40 and after > 70
    assert not set(names["openings"][: len(names["training"])]) & set(names["openings"][len(names["training"]) :])


def test_the_maths_of_minimal_is_that_of_the_stage_files(replacements):
    page = types.SimpleNamespace(**run_page("examples/minimal.py", STEPS=2))
    s, mask = train.Settings(preset="plain"), torch.ones_like(page.rewards)
    old, values = page.old_logprobs, page.old_values
    rewards = reward.kl_penalized_rewards(page.task_rewards, old, page.ref_logprobs, mask, kl_coef=s.kl_coef)
    advantages, returns = ppo.gae(rewards, values, mask, gamma=s.gamma, lam=s.lam)
    assert_close((page.rewards, page.advantages, page.returns), (rewards, ppo.whiten(advantages, mask), returns))
    moved = old + torch.randn_like(old)  # far enough to be clipped on both sides
    assert_close(page.policy_loss(moved, old, advantages), ppo.policy_loss(moved, old, advantages, mask, clip=s.clip))
    rows = page.rows
    assert_close(page.value_loss, ppo.value_loss(page.values, values[rows], returns[rows], mask[rows], clip=torch.inf))
    queries, responses = page.tokens.tensor_split([-s.response_tokens], dim=1)
    assert_close(page.ref_logprobs, model.Policy(page.reference)(queries, responses)[0], atol=1e-4, rtol=0)
    assert (page.BATCH_SIZE, page.MINIBATCH_SIZE) == (s.batch_size, s.minibatch_size)


@pytest.mark.parametrize(
    "answer, ended, expected",
    [
        ("A kite is a toy that flies.", True, True),
        ("A kite is a toy that flies.", False, False),
        ("A kite is a toy. It flies high.", True, False),
        ("A plane is a thing that flies.", True, False),
        ("A kite.", True, False),
        ("", True, False),
    ],
)
def test_the_rule_of_chat(answer, ended, expected):
    source = (ROOT / "examples/chat.py").read_text("utf-8")
    on_target = run_page("examples/chat.py", source.partition("random.seed")[0])["on_target"]
    assert on_target(answer, "kite", ended) is expected


def test_chat_learns_its_rule_and_saves_a_plain_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lm = save_chat_lm(tmp_path / "lm")
    names = run_page("examples/chat.py", MODEL=lm, LR=3e-3, TOKENS=4, TOPICS=["kite"] * 32)
    last_line = capsys.readouterr().out.splitlines()[-1]
    before, after = map(int, re.fullmatch(r"on target: (\d+)% -> (\d+)%", last_line).groups())
    assert after > before + 30
    assert transformers.AutoModelForCausalLM.from_pretrained(names["folder"]).generation_config.eos_token_id == [0]


def test_chat_stays_put_while_its_rule_is_never_met(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_page("examples/chat.py", MODEL=save_word_lm(tmp_path / "lm", ["a"]), STEPS=2)
    assert_close(names["policy"].lm.state_dict(), names["reference"].lm.state_dict(), atol=0, rtol=0)
    assert "no signal" in capsys.readouterr().out
    assert not {topic for _, topic in names["TRAINING"]} & {topic for _, topic in names["HELD_OUT"]}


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
