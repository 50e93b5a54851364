"""What is measured of a step, and whether the run is getting anywhere."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import ppo
import reward
from run.console import say
from run.refusal import Refusal

if TYPE_CHECKING:
    from train import Batch, Trainer


def step_metrics(trainer: "Trainer", batch: "Batch", returns: Tensor, losses: dict[str, float]) -> dict[str, float]:
    """A step's metrics. NaN, written as null, stands where there is nothing to measure."""
    s, metrics = trainer.s, {}
    for number, task in enumerate(s.tasks):
        own = batch.tasks == number
        rewards, kl = batch.scores[own, -1], batch.kl[own]
        metrics[f"reward/{task}"] = rewards.mean().item()
        metrics[f"hit_rate/{task}"] = batch.hits[own].mean().item()
        metrics[f"kl/{task}"] = kl.mean().item()
        metrics[f"objective/{task}"] = objective(trainer, number, rewards, kl).mean().item()
    metrics |= losses
    metrics |= {
        "recall_loss": metrics.pop("extra_loss") / s.recall_weight if s.recall_weight else math.nan,
        "explained_variance": ppo.explained_variance(batch.values, returns, batch.mask),
        "kl": batch.kl.mean().item(),
        "kl_coef": trainer.kl_coef,
        "signal": has_signal(trainer, batch),
        "lr": trainer.optimizer.param_groups[0]["lr"],
        "entropy": -ppo.masked_mean(batch.logprobs, batch.mask).item(),
        "cut_off_rate": cut_off_rate(trainer, batch),
        "response_length": batch.mask.sum(1).float().mean().item(),
    }
    if s.algo != "ppo":  # there is no value head
        metrics |= {"value_loss": math.nan, "explained_variance": math.nan}
    return metrics


def has_signal(trainer: "Trainer", batch: "Batch") -> bool:
    """False if the responses that are compared with each other earned the same, or all but so beside the KL penalty."""
    rows = torch.arange(len(batch.tasks), device=trainer.device)
    groups = rows // trainer.s.group_size if trainer.s.algo == "grpo" else batch.tasks
    too_alike = reward.spread(batch.scores[:, -1], groups) <= trainer.kl_coef / 100
    return not too_alike


def cut_off_rate(trainer: "Trainer", batch: "Batch") -> float:
    """The share of responses that ran into the length cap, where they could have ended before it."""
    return 1 - batch.ended.float().mean().item() if trainer.stop_at else math.nan


def objective(trainer: "Trainer", task: int, task_rewards: Tensor, kl: Tensor) -> Tensor:
    """What PPO maximizes, for each response to a task."""
    weight = trainer.s.kl_weights[task] if trainer.s.kl_weights else 1
    return task_rewards - trainer.kl_coef * weight * kl


def check_progress(log: list[dict[str, Any]], *, max_ratio: float) -> None:
    """Warn if the first 3 steps gave nothing to learn from, and end a run whose updates are all skipped."""
    if len(log) == 3 and not any(row.get("signal", True) for row in log):
        say("Warning: the reward gives no signal: for 3 steps, the responses compared earned about the same.")
    if len(log) >= 5 and not any(row["updates"] for row in log[-5:]):
        ratio = log[-1]["largest_ratio"]
        cause = f"a ratio of {ratio:.3g} passes --max-ratio" if ratio > max_ratio else "the gradient is not finite"
        raise Refusal(f"every update was skipped for 5 steps in a row: {cause}. Try a lower --lr or --precision fp32")
