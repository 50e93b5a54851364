"""A step's line in metrics.jsonl. `self` is a trainer: this is one of its methods."""

import math
from typing import Any

from torch import Tensor

import ppo


def measure(self: Any, batch: Any, returns: Tensor, losses: dict[str, float]) -> dict[str, float]:
    """A step's metrics. NaN, written as null, stands where there is nothing to measure."""
    s = self.s
    metrics = {}
    for number, task in enumerate(s.tasks):
        own = batch.tasks == number
        metrics[f"reward/{task}"] = batch.scores[own, -1].mean().item()
        metrics[f"hit_rate/{task}"] = batch.hits[own].mean().item()
        metrics[f"kl/{task}"] = batch.kl[own].mean().item()
    metrics |= losses
    weighted_recall = metrics.pop("recall_loss" if "recall_loss" in losses else "extra_loss", math.nan)
    metrics |= {
        "recall_loss": weighted_recall / s.recall_weight if s.recall_weight else math.nan,
        "explained_variance": ppo.explained_variance(batch.values, returns, batch.mask),
        "kl": batch.kl.mean().item(),
        "kl_coef": self.kl_coef,
        "lr": self.optimizer.param_groups[0]["lr"],
        "entropy": -ppo.masked_mean(batch.logprobs, batch.mask).item(),
        "response_length": batch.mask.sum(1).float().mean().item(),
    }
    if s.algo != "ppo":  # there is no value head
        metrics |= {"value_loss": math.nan, "explained_variance": math.nan}
    return metrics
