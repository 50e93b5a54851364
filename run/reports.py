"""What is measured of a trainer, and what the user sees of it: the progress bar, samples, and the final table."""

import math
import statistics
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

import data
import ppo
import reward
from run.parallel import processes, rank
from run.settings import Settings

Batch = Any  # train.Batch, which this package may not import


class Trainer(Protocol):
    """What a report needs of `train.Trainer`."""

    s: Settings
    tokenizer: PreTrainedTokenizerBase
    controls: list[data.Tokens]
    prompts: list[data.Tokens]
    held_out: list[data.Tokens]
    kl_coef: float
    optimizer: torch.optim.Adam

    def generator(self, step: int) -> torch.Generator: ...
    def collect(self, episodes: list[data.Episode], generator: torch.Generator, score_every: int) -> Batch: ...
    def rewards(self, batch: Batch, kl_coef: float) -> Tensor: ...
    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor]: ...
    def describe(self, batch: Batch) -> list[dict[str, Any]]: ...


def measure(trainer: Trainer, batch: Batch, returns: Tensor, losses: dict[str, float]) -> dict[str, float]:
    """A step's metrics. NaN, written as null, stands where there is nothing to measure."""
    s, metrics = trainer.s, {}
    for number, task in enumerate(s.tasks):
        own = batch.tasks == number
        mean_reward = batch.scores[own, -1].mean().item()
        kl = batch.kl[own].mean().item()
        metrics[f"reward/{task}"] = mean_reward
        metrics[f"hit_rate/{task}"] = batch.hits[own].mean().item()
        metrics[f"kl/{task}"] = kl
        metrics[f"objective/{task}"] = objective(trainer, number, mean_reward, kl)
    metrics |= losses
    weighted_recall = metrics.pop("recall_loss" if "recall_loss" in losses else "extra_loss", math.nan)
    metrics |= {
        "recall_loss": weighted_recall / s.recall_weight if s.recall_weight else math.nan,
        "explained_variance": ppo.explained_variance(batch.values, returns, batch.mask),
        "kl": batch.kl.mean().item(),
        "kl_coef": trainer.kl_coef,
        "lr": trainer.optimizer.param_groups[0]["lr"],
        "entropy": -ppo.masked_mean(batch.logprobs, batch.mask).item(),
        "response_length": batch.mask.sum(1).float().mean().item(),
    }
    if s.algo != "ppo":  # there is no value head
        metrics |= {"value_loss": math.nan, "explained_variance": math.nan}
    return metrics


def objective(trainer: Trainer, task: int, mean_reward: float, kl: float) -> float:
    """What PPO maximizes."""
    weight = trainer.s.kl_weights[task] if trainer.s.kl_weights else 1
    return mean_reward - trainer.kl_coef * weight * kl


def evaluate(trainer: Trainer, phase: str) -> dict[str, Any]:
    """Figures and samples for each task, on prompts that training never sees."""
    figures, samples = {}, []
    generator = trainer.generator(0)
    count = len(trainer.held_out)
    for number, task in enumerate(trainer.s.tasks):
        batch = trainer.collect([(number, prompt) for prompt in trainer.held_out], generator, 0)
        rewards = batch.scores[:, -1]
        figures[task] = {
            "reward": rewards.mean().item(),
            "reward_se": rewards.std().item() / math.sqrt(count) if count > 1 else None,
            "hit_rate": batch.hits.sum().item() / count,
            "kl": batch.kl.mean().item(),
            "objective": objective(trainer, number, rewards.mean().item(), batch.kl.mean().item()),
            "distinct_2": reward.distinct_2(batch.tokens),
            "perplexity": (-ppo.masked_mean(batch.ref_logprobs, batch.mask)).exp().item(),
        }
        samples += [{"phase": phase} | sample for sample in trainer.describe(batch)]
    return {"figures": figures, "samples": samples}


def describe(trainer: Trainer, batch: Batch) -> list[dict[str, Any]]:
    """Each episode as text, with its reward."""
    tasks = [trainer.s.tasks[task] for task, _ in batch.episodes]
    prompts, responses = data.decode([prompt for _, prompt in batch.episodes], batch.tokens, trainer.tokenizer)
    rows = zip(tasks, prompts, responses, batch.scores[:, -1].tolist(), batch.hits.tolist(), strict=True)
    return [dict(zip(("task", "prompt", "response", "reward", "hit"), row, strict=True)) for row in rows]


def trace(trainer: Trainer, batch: Batch) -> list[dict[str, Any]]:
    """Token by token, for each task, the episodes that hold its highest and its lowest advantage."""
    task_rewards = trainer.rewards(batch, 0)
    penalties = trainer.rewards(batch, trainer.kl_coef) - task_rewards
    advantages, _ = trainer.estimate(batch)
    columns = {"task_reward": task_rewards, "kl_penalty": penalties, "value": batch.values, "advantage": advantages}
    chosen = []
    for task in batch.tasks.unique():
        own = (batch.tasks == task).nonzero()[:, 0]
        chosen += [int(own[advantages[own].amax(1).argmax()]), int(own[advantages[own].amin(1).argmin()])]
    episodes = trainer.describe(batch)
    for row in chosen:
        numbers = {name: column[row, batch.mask[row]].tolist() for name, column in columns.items()}
        episodes[row]["tokens"] = [
            {"text": trainer.tokenizer.decode([token])} | {name: numbers[name][t] for name in numbers}
            for t, token in enumerate(batch.tokens[row])
        ]
    return [episodes[row] for row in dict.fromkeys(chosen)]


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


def introduce(trainer: Trainer, config: dict[str, Any], folder: Path) -> None:
    """What this run is made of, now that every default is settled."""
    shared = f", {processes()} processes" if processes() > 1 else ""
    distinct = len(set(map(tuple, trainer.prompts)))
    parts = {
        "device": f"{config['device']}, {config['precision']}{shared}",
        "model": config["model"],
        "reference": config.get("reference"),
        "reward": config["reward"] or config["reward_model"],
        "data": f"{config['data']} ({len(trainer.prompts):,} training prompts, {distinct:,} distinct)",
        "folder": folder,
        "a query": repr(trainer.tokenizer.decode(trainer.controls[0] + trainer.prompts[0])),
    }
    say("\n".join(f"{name:<10}{value}" for name, value in parts.items() if value))


def progress_bar(*, done: int, steps: int) -> tqdm:
    layout = "{n}/{total} |{bar}| {remaining} left{postfix}"
    return tqdm(total=steps, initial=done, bar_format=layout, disable=rank() > 0)


def show_step(bar: tqdm, figures: dict[str, float], *, samples: list[dict[str, Any]]) -> None:
    for sample in {sample["task"]: sample for sample in samples}.values():
        say(show(sample))
    rewards = {name.removeprefix("reward/"): x for name, x in figures.items() if name.startswith("reward/")}
    parts = [f"{task} {x:+.2f}" for task, x in rewards.items() if not math.isnan(x)]
    bar.set_postfix_str(", ".join([*parts, f"KL {figures['kl']:z.1f}"]), refresh=False)
    bar.update()


def report(folder: Path, before: dict[str, Any], after: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    columns = dict(reward="+z.2f", hit_rate=".0%", kl="z.1f", objective="+z.2f", distinct_2=".2f", perplexity=".0f")
    width = max(len("held out"), *map(len, after))
    print(f"\n{'held out':<{width}}" + "".join(f"{name:>16}" for name in columns))
    for task in after:
        cells = []
        for name, style in columns.items():
            figures = [after[task].get(name)] if before is after else [before[task].get(name), after[task].get(name)]
            known = all(x is not None and not math.isnan(x) for x in figures)
            cells.append(" -> ".join(f"{x:{style}}" for x in figures) if known else "-")
        print(f"{task:<{width}}" + "".join(f"{cell:>16}" for cell in cells))
    print("\nThe best sample of each task:")
    for task in after:
        print(show(max((sample for sample in samples if sample["task"] == task), key=lambda x: x["reward"])))
    for task in after:
        variety = after[task]["distinct_2"]
        if variety is not None and variety < max(0.1, (before[task]["distinct_2"] or 0) / 2):
            print(f"Warning: {task} shows collapse (distinct_2 {variety:.2f}). Read its samples; raise --kl-coef.")
        empty = statistics.mean(not sample["response"].strip() for sample in samples if sample["task"] == task)
        if empty > 0.2:
            print(f"Warning: {empty:.0%} of the {task} responses are empty. Check what the reward pays for no text.")
    print(f"\nPictures in {folder}:", ", ".join(sorted(path.name for path in folder.glob("*.png"))) or "none")
    if (folder / "model").is_dir():
        print(f"Model: {folder / 'model'}")


def show(sample: dict[str, Any]) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in f"{sample['prompt']}|{sample['response']}")
    return f"{sample['reward']:+6.2f} [{sample['task']}]{text}"
