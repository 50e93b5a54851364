"""Programs written against a release do what they did."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import types

import pytest
import torch
from conftest import ROOT, metrics_of, save_lm
from torch.testing import assert_close

import data
import model
import ppo
import run
import train

STAGES = ["collect", "rollout", "estimate", "rewards", "advantages", "update", "measure", "adapt_kl_coef"]


def two_steps(settings, kind=train.Trainer):
    trainer = run.load(settings, kind)[0]
    return repr([trainer.step(step)[1] for step in (1, 2)])


@pytest.mark.parametrize("preset", [None, "neutral"])
@pytest.mark.parametrize(
    "changes",
    [
        dict(tasks=("positive",), no_control=True),
        dict(tasks=("positive", "neutral", "negative")),
        dict(score_every=0),
        dict(score_every=1),
        dict(score_every=0, lam=0.3),
    ],
    ids=str,
)
def test_replace_trains_as_the_constructor_does(parts, preset, changes):
    direct = train.Settings(**parts, preset=preset, **changes)
    original = train.Settings(**parts, preset=preset)
    for start in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert dataclasses.replace(start, **changes) == direct
    assert two_steps(dataclasses.replace(original, **changes)) == two_steps(direct)


def test_a_given_setting_survives_replace():
    given = train.Settings(lam=0.3, kl_weights=(1, 0.5, 0.7))
    changed = dataclasses.replace(given, score_every=0, tasks=("positive", "neutral", "negative"))
    assert (changed.lam, changed.kl_weights) == (0.3, (1, 0.5, 0.7))


@pytest.mark.parametrize("given, lam", [(dict(lam=0.3), 0.3), ({}, 0.8)])
def test_a_function_handed_straight_to_a_trainer(parts, given, lam):
    def length(completions, **_):
        return [len(text) for text in completions]

    s = train.Trainer(train.Settings(**given), *model.load_lm(parts["model"]), length, [[5], [6]]).s
    assert (s.lam, s.score_every, s.recall_weight) == (lam, 0, 0.2)


@pytest.mark.parametrize("how", ["assigned", "mixin"])
@pytest.mark.parametrize("name", STAGES)
def test_a_step_calls_each_override_once(parts, name, how):
    calls = []

    def counted(self, *args, **keywords):
        calls.append(name)
        return getattr(train.Trainer, name)(self, *args, **keywords)

    mixin = type("Mixin", (), {name: counted} if how == "mixin" else {})
    settings = train.Settings(**parts | dict(minibatch_size=1))  # three chunks
    trainer = run.load(settings, type("Mine", (mixin, train.Trainer), {}))[0]
    if how == "assigned":
        setattr(trainer, name, types.MethodType(counted, trainer))
    trainer.step(1)
    assert calls == [name]


@pytest.mark.parametrize("sampler", ["collect", "rollout"])
@pytest.mark.parametrize("estimator", ["estimate", "advantages"])
def test_overrides_steer_the_step_and_the_reports(parts, sampler, estimator):
    def sevens(self, episodes, generator, score_every):
        batch = getattr(train.Trainer, sampler)(self, episodes, generator, score_every)
        batch.scores.fill_(7)
        return batch

    def zeros(self, batch, *rewards):
        advantages, returns = getattr(train.Trainer, estimator)(self, batch, *rewards)
        return 0 * advantages, returns

    trainer = run.load(train.Settings(**parts), type("Mine", (train.Trainer,), {sampler: sevens, estimator: zeros}))[0]
    batch, metrics = trainer.step(1)
    assert (metrics["reward/positive"], metrics["policy_loss"]) == (7, 0)
    assert trainer.evaluate("after")["figures"]["positive"]["reward"] == 7
    assert {token["advantage"] for episode in trainer.trace(batch) for token in episode["tokens"]} == {0}


def test_one_more_draw_in_the_rollout_repeats_no_noise(trainer):
    t, seen = trainer(minibatch_size=1), []
    sample, rollout = t.policy.sample, t.rollout
    t.policy.sample = lambda queries, tasks, noise: seen.append(noise.flatten()) or sample(queries, tasks, noise)
    t.rollout = lambda x, generator, every: (
        seen.append(torch.rand(1, generator=generator)) or rollout(x, generator, every)
    )
    t.step(1)
    assert len(torch.cat(seen).unique()) == 1 + 12 * 6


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


def test_the_notebook_preset_centres_nothing(parts):
    options = parts | dict(preset="notebook", min_chars=0, ppo_epochs=1)
    raw, centred = (two_steps(train.Settings(**options, raw_rewards=raw)) for raw in (True, False))
    assert two_steps(train.Settings(**options)) == raw != centred


def test_the_plain_preset_is_the_textbook(trainer, tmp_path):
    t = trainer(preset="plain", model=save_lm(tmp_path, initializer_range=0.2))
    t.step(1)
    batch, _ = t.step(2)
    rewards = -0.1 * (batch.logprobs - batch.ref_logprobs)
    rewards[:, -1] += batch.scores[:, 0]
    advantages, returns = ppo.gae(rewards, batch.values, batch.mask, gamma=1, lam=0.95)
    assert_close(t.estimate(batch), (ppo.whiten(advantages, batch.mask), returns))
    assert t.controls == [[]] and t.s.recall_weight == 0


def test_grpo_says_that_it_has_no_early_credit(capsys):
    train.parse(["--algo", "grpo"])
    assert "no early credit" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="closes descriptors between fork and exec")
def test_it_trains_with_its_output_closed(flags, tmp_path):
    command = [sys.executable, ROOT / "train.py", *flags(out=tmp_path)]
    assert subprocess.run(command, preexec_fn=lambda: os.closerange(1, 3), timeout=300).returncode == 0
    assert len(metrics_of(tmp_path)) == 2 and (tmp_path / "eval.json").exists()


@pytest.mark.parametrize("delimiter", ",;")
def test_a_valid_csv_is_read_as_the_standard_says(tmp_path, delimiter):
    text = f"My score out of ten{delimiter}8\nA fine film"
    (tmp_path / "a.csv").write_text(f'id{delimiter}text\n1{delimiter}"{text}"')
    assert list(data.read_texts(str(tmp_path / "a.csv"))) == [text]
