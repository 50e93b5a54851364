"""What is measured on the held-out prompts, before and after training."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

import data
import ppo
import reward
from run.metrics import cut_off_rate, objective

if TYPE_CHECKING:
    from train import Batch, Trainer


def measure(trainer: "Trainer") -> dict[str, Any]:
    """Figures and samples for each task, on prompts that training never sees."""
    figures, samples = {}, []
    generator = trainer.generator(0)
    count = len(trainer.held_out)
    for number, task in enumerate(trainer.s.tasks):
        batch = trainer.rollout([(number, prompt) for prompt in trainer.held_out], generator, 0)
        rewards = batch.scores[:, -1]
        episodes = describe(trainer, batch)
        figures[task] = {
            **mean_and_error("reward", rewards),
            **mean_and_error("hit_rate", batch.hits),
            **mean_and_error("kl", batch.kl),
            **mean_and_error("objective", objective(trainer, number, rewards, batch.kl)),
            "distinct_2": distinct_2(batch.tokens),
            "perplexity": (-ppo.masked_mean(batch.ref_logprobs, batch.mask)).exp().item(),
            "response_length": batch.mask.sum().item() / count,
            "cut_off_rate": cut_off_rate(trainer, batch),
            "empty_rate": sum(not episode["response"].strip() for episode in episodes) / count,
        }
        samples += episodes
    return {"figures": figures, "samples": samples}


def mean_and_error(name: str, values: Tensor) -> dict[str, float]:
    """The mean of (batch,) values, and its standard error."""
    error = values.std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return {name: values.sum().item() / len(values), f"{name}_se": error}


def describe(trainer: "Trainer", batch: "Batch") -> list[dict[str, Any]]:
    """Each episode as text, with its reward."""
    tasks = [trainer.s.tasks[task] for task, _ in batch.episodes]
    texts, responses = data.decode(
        [prompt for _, prompt in batch.episodes], batch.tokens, trainer.tokenizer, trainer.stop_at
    )
    prompts = [reward.plain_prompt(text) for text in texts]
    rows = zip(tasks, prompts, responses, batch.scores[:, -1].tolist(), batch.hits.tolist(), strict=True)
    return [dict(zip(("task", "prompt", "response", "reward", "hit"), row, strict=True)) for row in rows]


def distinct_2(responses: Sequence[Sequence[int]]) -> float | None:
    """The distinct share of all pairs of neighbouring tokens. It collapses when a policy games its reward."""
    pairs = [pair for tokens in responses for pair in itertools.pairwise(tokens)]
    return len(set(pairs)) / len(pairs) if pairs else None


def verdict(before: Sequence[float], after: Sequence[float]) -> str:
    """Whether the rewards on the same prompts have changed by more than noise.

    If nothing has changed, each difference is as likely to have either sign, and `noise` is the deviation of their
    sum. By Hoeffding's inequality the sum then passes 2.5 times that in under 5% of cases, whatever the rewards are.
    """
    differences = [new - old for old, new in zip(before, after, strict=True)]
    noise = math.hypot(*differences)
    if abs(sum(differences)) <= 2.5 * noise:
        return "no change beyond noise"
    return "learned" if sum(differences) > 0 else "worse"
