"""examples/chat.py, on tiny models."""

import re

import pytest
import torch
import transformers
from conftest import ROOT, run_page, save_chat_lm, save_word_lm
from torch.testing import assert_close

import model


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
    names = run_page("examples/chat.py", MODEL=lm, LR=1e-2, TOKENS=4, TOPICS=["kite"] * 32)
    printed = capsys.readouterr().out
    assert re.search(rf"step 10  reward \S+  KL +{names['kl']:.1f} ", printed) and names["kl"] > 0.1
    last_line = printed.splitlines()[-1]
    before, after = map(int, re.fullmatch(r"on target: (\d+)% -> (\d+)%", last_line).groups())
    assert after > before + 30
    saved = transformers.AutoModelForCausalLM.from_pretrained(names["folder"]).generation_config
    assert saved.eos_token_id == [0] and saved.max_new_tokens > 100  # it isn't cut off where training was


def test_the_instruction_is_a_constant_at_the_top(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lm = save_word_lm("lm", ["Be", "brief", ".", "kite", "please"])
    names = run_page("examples/chat.py", MODEL=lm, STEPS=0, TOKENS=1, INSTRUCTION="{question} please")
    assert names["tokenizer"].decode(names["encode"]("kite")) == "Be brief . kite please"
    names = run_page("examples/chat.py", MODEL=lm, STEPS=0, TOKENS=1, INSTRUCTION="{question}", SYSTEM="")
    assert names["tokenizer"].decode(names["encode"]("kite")) == "kite"


def test_chat_stays_put_while_its_rule_is_never_met(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_page("examples/chat.py", MODEL=save_word_lm(tmp_path / "lm", ["a"]), STEPS=2)
    assert abs(names["kl"]) < 0.01
    assert "no signal" in capsys.readouterr().out
    assert not {topic for _, topic in names["TRAINING"]} & {topic for _, topic in names["HELD_OUT"]}


def test_chat_pays_the_centred_rule_less_the_kl_penalty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = dict(STEPS=3, BATCH_SIZE=64, LR=1e-2, TOKENS=4, TOPICS=["kite"] * 17)
    names = run_page("examples/chat.py", MODEL=save_chat_lm("lm"), **sizes)
    batch, original = names["batch"], model.Policy(model.load_lm("lm")[0])
    log_ratio = batch.logprobs - original.evaluate(batch)[0]
    assert log_ratio.abs().mean() > 0.01
    paid = (names["rewards"] + names["KL_COEF"] * log_ratio).sum(1)
    hits = (batch.responses[:, :2] == torch.tensor([2, 0])).all(1).float()  # the good answer, and the end
    assert (paid[hits == 1] > 0).all() and paid.mean().item() == pytest.approx(0, abs=1e-5)
    assert_close(paid - paid.min(), (paid > 0).float())
