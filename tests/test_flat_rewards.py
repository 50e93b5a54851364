"""Rewards that are the same for all, or for nearly all."""

import pytest
import torch
from conftest import estimate, metrics_of, save_lm
from torch.testing import assert_close

import model
import reward
import train


@pytest.mark.parametrize(
    "changes",
    [{}, dict(precision="bf16"), dict(preset="plain"), dict(algo="grpo", group_size=2), dict(score_every=2)],
    ids=str,
)
@pytest.mark.parametrize("constant", [0, 1])
@pytest.mark.slow
def test_a_run_without_signal_stays_where_it_is_and_says_why(parts, tmp_path, capsys, no_pictures, changes, constant):
    options = dict(reward_model=None, reward=lambda tasks, **_: [constant] * len(tasks), steps=5, out=tmp_path)
    train.train(train.Settings(**parts | options | changes))
    trained, original = (model.load_lm(str(x))[0].state_dict() for x in (tmp_path / "model", parts["model"]))
    assert_close(trained, original, atol=0, rtol=0)
    assert len(metrics_of(tmp_path)) == 5 and capsys.readouterr().out.count("gives no signal") == 1


def test_a_policy_that_has_drifted_still_pays_for_it_when_all_earn_the_same(trainer):
    t = trainer()
    batch, _ = t.step(1)
    batch.scores, batch.ref_logprobs = torch.ones_like(batch.scores), batch.logprobs - 1
    assert_close(t.rewards(batch, 0.5).sum(), -0.5 * t.by_task(t.s.kl_weights, batch).sum() * 6)


def paying(parts, function, kind=train.Trainer, **changes):
    options = parts | dict(reward_model=None, reward=function) | changes
    return train.load(train.Settings(**options), make_trainer=kind)[0]


def drifted_batch(t):
    """A batch of a policy that has left its reference."""
    batch = t.rollout(t.episodes(1), t.generator(1), t.s.score_every)
    batch.ref_logprobs = batch.logprobs - torch.rand(batch.mask.shape, generator=t.generator(1))
    return batch


def test_a_flat_group_has_two_members_or_more_and_no_more_than_rounding_between_them():
    earned = torch.tensor([0, 0, 0, 0.001, 7, 1000, 1000.0001])
    flat = reward.in_flat_group(earned, torch.tensor([0, 0, 1, 1, 2, 3, 3]))
    assert flat.tolist() == [True, True, False, False, False, True, True]


@pytest.mark.parametrize("changes", [dict(algo="ppo"), dict(algo="reinforce", kl_weights=(1, 2, 3)), {}], ids=str)
def test_only_those_compared_with_a_hit_get_advantages(parts, changes):
    t = paying(parts, lambda tasks, **_: [1] + [0] * (len(tasks) - 1), **dict(algo="grpo", group_size=2) | changes)
    batch = drifted_batch(t)
    advantages, returns = estimate(t, batch)
    compared = torch.arange(12) < 2 if t.s.algo == "grpo" else batch.tasks == batch.tasks[0]
    assert advantages.any(1).tolist() == compared.tolist() and advantages[0, -1] > 0
    assert returns.any(1).all()  # the value head still learns what KL costs


class OwnRewards(train.Trainer):
    bonus = 0

    def rewards(self, batch, kl_coef):
        paid = batch.scores[:, -1] + self.bonus * (batch.responses[:, 0] % 2)
        return reward.kl_penalized_rewards(paid, batch.logprobs, batch.ref_logprobs, batch.mask, kl_coef=kl_coef)


@pytest.mark.parametrize("changes", [{}, dict(preset="plain"), dict(algo="grpo", group_size=4)], ids=str)
def test_the_rule_goes_by_what_a_subclass_pays(parts, changes):
    t = paying(parts, lambda tasks, **_: [-1] * len(tasks), OwnRewards, **changes)
    batch = drifted_batch(t)
    assert not estimate(t, batch)[0].any()
    t.bonus = 5
    first_advantages, odd = estimate(t, batch)[0][:, 0], batch.responses[:, 0] % 2 == 1
    assert first_advantages[odd].mean() > first_advantages[~odd].mean() + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "grpo"])
def test_a_reward_that_is_mostly_0_is_learned(parts, tmp_path, algo):
    def rare(completions, **_):
        return [" film" in text for text in completions]

    sizes = dict(steps=24, batch_size=64, minibatch_size=16, response_tokens=4, lr=1e-3)
    sizes["model"] = save_lm(tmp_path, n_embd=64, initializer_range=0.1)
    finals = []
    for seed in range(3):
        t = paying(parts, rare, algo=algo, tasks=["film"], no_control=True, kl_coef=0.02, seed=seed, **sizes)
        rewards = [t.step(step)[1]["reward/film"] for step in range(1, 25)]
        assert sum(rewards[:2]) / 2 < 0.05
        finals.append(sum(rewards[-3:]) / 3)
    assert min(finals) > 0.5
