"""Held-out figures, samples as text, and episodes token by token. `self` is a trainer: these are its methods."""

import math
from typing import Any

import data
import ppo
import reward


def evaluate(self: Any, phase: str) -> dict[str, Any]:
    """Figures and samples for each task, on prompts that training never sees."""
    figures, samples = {}, []
    generator = self.generator(0)
    count = len(self.held_out)
    for number, task in enumerate(self.s.tasks):
        batch = self.rollout([(number, prompt) for prompt in self.held_out], generator, score_every=0)
        rewards = batch.scores[:, -1]
        figures[task] = {
            "reward": rewards.mean().item(),
            "reward_se": rewards.std().item() / math.sqrt(count) if count > 1 else None,
            "hit_rate": batch.hits.sum().item() / count,
            "kl": batch.kl.mean().item(),
            "distinct_2": reward.distinct_2(batch.tokens),
            "perplexity": (-ppo.masked_mean(batch.ref_logprobs, batch.mask)).exp().item(),
        }
        samples += [{"phase": phase} | sample for sample in self.describe(batch)]
    return {"figures": figures, "samples": samples}


def describe(self: Any, batch: Any) -> list[dict[str, Any]]:
    """Each episode as text, with its reward."""
    prompts, responses = data.decode([prompt for _, prompt in batch.episodes], batch.tokens, self.tokenizer)
    columns = {
        "task": [self.s.tasks[task] for task, _ in batch.episodes],
        "prompt": prompts,
        "response": responses,
        "reward": batch.scores[:, -1].tolist(),
        "hit": batch.hits.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def trace(self: Any, batch: Any) -> list[dict[str, Any]]:
    """Token by token, for each task, the episodes that hold its highest and its lowest advantage."""
    rewards = self.rewards(batch, self.kl_coef)
    task_rewards = self.rewards(batch, kl_coef=0)
    advantages, _ = self.advantages(batch, rewards)
    columns = {
        "task_reward": task_rewards,
        "kl_penalty": rewards - task_rewards,
        "value": batch.values,
        "advantage": advantages,
    }
    chosen = []
    for task in batch.tasks.unique():
        own = (batch.tasks == task).nonzero()[:, 0]
        chosen += [int(own[advantages[own].amax(1).argmax()]), int(own[advantages[own].amin(1).argmin()])]
    episodes = self.describe(batch)
    for row in chosen:
        numbers = {name: column[row, batch.mask[row]].tolist() for name, column in columns.items()}
        episodes[row]["tokens"] = [
            {"text": self.tokenizer.decode([token])} | {name: numbers[name][t] for name in numbers}
            for t, token in enumerate(batch.tokens[row])
        ]
    return [episodes[row] for row in dict.fromkeys(chosen)]
