"""What is measured of a step, and whether the run is getting anywhere."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import ppo
import reward
from run.console import MOSTLY_CUT_OFF, cut_off_warning, say
from run.refusal import Refusal
from run.user_reward import Rewards

if TYPE_CHECKING:
    from train import Batch, Trainer

NO_UPDATE = dict.fromkeys("policy_loss value_loss clip_fraction grad_norm largest_ratio".split(), math.nan)
NO_UPDATE |= {"updates": 0, "skipped": 0}


def step_metrics(trainer: "Trainer", batch: "Batch", returns: Tensor, losses: dict[str, float]) -> dict[str, float]:
    """A step's metrics. NaN, written as null, stands where there is nothing to measure."""
    s, metrics = trainer.s, {}
    earned = as_reported(trainer, batch.scores[:, -1], batch.ended)
    for number, task in enumerate(s.tasks):
        own = batch.tasks == number
        rewards, kl = earned["reward"][own], batch.kl[own]
        metrics[f"reward/{task}"] = rewards.nanmean().item()
        metrics[f"hit_rate/{task}"] = batch.hits[own].mean().item()
        metrics[f"kl/{task}"] = kl.mean().item()
        metrics[f"objective/{task}"] = (rewards - kl_price(trainer, number) * kl).nanmean().item()
    metrics |= {name: part.nanmean().item() for name, part in earned.items() if name.startswith("part/")}
    metrics |= NO_UPDATE | losses
    metrics |= {
        "recall_loss": metrics.pop("extra_loss", math.nan) / s.recall_weight if s.recall_weight else math.nan,
        "explained_variance": ppo.explained_variance(batch.values, returns, batch.mask),
        "kl": batch.kl.mean().item(),
        "kl_coef": trainer.kl_coef,
        "signal": has_signal(trainer, batch),
        "lr": trainer.optimizer.param_groups[0]["lr"],
        "entropy": -ppo.masked_mean(batch.logprobs, batch.mask).item(),
        "cut_off_rate": 1 - batch.ended.float().mean().item() if trainer.stop_at else math.nan,
        "response_length": batch.mask.sum(1).float().mean().item(),
    }
    if s.algo != "ppo":  # there is no value head
        metrics |= {"value_loss": math.nan, "explained_variance": math.nan}
    return metrics


def as_reported(trainer: "Trainer", task_rewards: Tensor, ended: Tensor) -> dict[str, Tensor]:
    """The `reward` of the responses that were scored last, and each `part/NAME` if it has several. All are (batch,).

    What is reported holds nothing that was filled in for a None. It is NaN where no function had a say.
    """
    if not isinstance(trainer.scorer, Rewards):
        return {"reward": task_rewards}
    parts = trainer.scorer.parts[-len(task_rewards) :].to(task_rewards.device)
    columns = {f"part/{name}": part for name, part in zip(trainer.scorer.functions, parts.T, strict=True)}
    columns = columns if len(columns) > 1 else {}
    if parts.isnan().any():
        columns["reward"] = parts.nansum(1).where(~parts.isnan().all(1), torch.nan)
    if trainer.s.must_end:
        columns = {name: x.where(ended | x.isnan(), x.nan_to_num(torch.inf).min()) for name, x in columns.items()}
    return {"reward": task_rewards} | columns


def has_signal(trainer: "Trainer", batch: "Batch") -> bool:
    """False if the responses that are compared with each other earned the same, or all but so beside the KL penalty."""
    rivals = trainer.rivals(batch.tasks)
    none_compared = len(rivals.unique()) == len(rivals)
    spreads = reward.spreads(batch.scores[:, -1], rivals, group_size=len(rivals))
    return none_compared or max(spreads, default=0) > trainer.kl_coef / 100


def kl_price(trainer: "Trainer", task: int) -> float:
    """What a nat of KL costs in the objective. NaN while it is not known, unless there is no KL to pay for."""
    s = trainer.s
    unknown = s.kl_coef is None and not trainer.kl_coef and s.reference
    return math.nan if unknown else trainer.kl_coef * (s.kl_weights[task] if s.kl_weights else 1)


def without_false_hits(
    metrics: dict[str, float], before: dict[str, Any], log: list[dict[str, Any]]
) -> dict[str, float]:
    """A function has hits only if all its rewards are 0 or 1. One that pays 0 or -1 mustn't end at a hit rate of 0."""
    earlier = [(x["reward"], x["hit_rate"]) for x in before.values()]
    earlier += [(row[name], row[f"hit_rate{name[6:]}"]) for row in log for name in row if name.startswith("reward/")]
    unknown = any(hit_rate != hit_rate and not math.isnan(mean) for mean, hit_rate in earlier)
    return {name: math.nan if unknown and name.startswith("hit_rate/") else x for name, x in metrics.items()}


def check_progress(log: list[dict[str, Any]], *, max_ratio: float, must_end: bool = False) -> None:
    """Warn of a run that has nothing to learn from, and end one whose updates are all skipped."""
    if len(log) == 3 and not any(row.get("signal", True) for row in log):
        say("Warning: the reward gives no signal: for 3 steps, the responses compared earned about the same.")
    if must_end and [row for row in log if row["cut_off_rate"] >= MOSTLY_CUT_OFF] == log[-1:]:
        say(cut_off_warning(log[-1]["cut_off_rate"]))
    if len(log) >= 5 and all(row["skipped"] and not row["updates"] for row in log[-5:]):
        ratio = log[-1]["largest_ratio"]
        cause = f"a ratio of {ratio:.3g} passes --max-ratio" if ratio > max_ratio else "the gradient is not finite"
        raise Refusal(f"every update was skipped for 5 steps in a row: {cause}. Try a lower --lr or --precision fp32")
