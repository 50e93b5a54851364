"""examples/minimal.py, on tiny models."""

import re
import types

import pytest
import torch
import transformers
from conftest import ROOT, run_page, save_classifier, save_lm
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


@pytest.mark.slow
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
