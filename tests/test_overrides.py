"""A user may override any stage of the step."""

import types

import pytest
import torch

import train

STAGES = ["rollout", "rewards", "advantages", "update"]


@pytest.mark.parametrize("how", ["assigned", "mixin"])
@pytest.mark.parametrize("name", STAGES)
def test_a_step_calls_each_override_once(parts, name, how):
    calls = []

    def counted(self, *args, **keywords):
        calls.append(name)
        return getattr(train.Trainer, name)(self, *args, **keywords)

    mixin = type("Mixin", (), {name: counted} if how == "mixin" else {})
    settings = train.Settings(**parts | dict(minibatch_size=1))  # three chunks
    trainer = train.load(settings, make_trainer=type("Mine", (mixin, train.Trainer), {}))[0]
    if how == "assigned":
        setattr(trainer, name, types.MethodType(counted, trainer))
    calls.clear()  # loading samples a batch too
    trainer.step(1)
    assert calls == [name]


def test_overrides_steer_the_step_and_the_reports(parts):
    def sevens(self, episodes, generator, score_every):
        batch = train.Trainer.rollout(self, episodes, generator, score_every)
        batch.scores.fill_(7)
        return batch

    def zeros(self, batch, rewards):
        advantages, returns = train.Trainer.advantages(self, batch, rewards)
        return 0 * advantages, returns

    mine = type("Mine", (train.Trainer,), {"rollout": sevens, "advantages": zeros})
    trainer = train.load(train.Settings(**parts), make_trainer=mine)[0]
    batch, metrics = trainer.step(1)
    assert (metrics["reward/positive"], metrics["policy_loss"]) == (7, 0)
    assert train.evaluate(trainer)["figures"]["positive"]["reward"] == 7
    assert {token["advantage"] for episode in train.trace(trainer, batch) for token in episode["tokens"]} == {0}


def test_one_more_draw_in_the_rollout_repeats_no_noise(trainer):
    t, seen = trainer(minibatch_size=1), []
    sample, rollout = t.policy.sample, t.rollout
    t.policy.sample = lambda *inputs: seen.append(inputs[2].flatten()) or sample(*inputs)
    t.rollout = lambda x, generator, every: (
        seen.append(torch.rand(1, generator=generator)) or rollout(x, generator, every)
    )
    t.step(1)
    assert len(torch.cat(seen).unique()) == 1 + 12 * 6


def test_a_rollout_that_is_called_directly_has_no_gradients(parts):
    network = torch.nn.Linear(1, 1)

    def judge(tasks, **_):
        return network(torch.ones(len(tasks), 1))[:, 0].numpy()

    t = train.load(train.Settings(**parts | dict(reward_model=None, reward=judge)))[0]
    assert t.rollout(t.episodes(1), t.generator(1), 0).scores.shape == (12, 1)
