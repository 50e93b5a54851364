"""What is measured on the held-out prompts, before and after training."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

import data
import reward
from run import console
from run.metrics import as_reported, kl_price

if TYPE_CHECKING:
    from train import Batch, Trainer

Sample = dict[str, Any]


class Measured(TypedDict):
    figures: dict[str, dict[str, Any]]  # by task
    samples: list[Sample]  # for each task in turn, one for each held-out prompt


def measure(trainer: "Trainer", title: str = "", *, greedy: bool = False) -> Measured:
    """Figures and samples for each task. With `greedy`, also what the likeliest response to each prompt earns."""
    tasks, held_out, size = trainer.s.tasks, trainer.held_out, trainer.policy.at_once
    generator = trainer.generator(0)
    measured = Measured(figures={}, samples=[])
    with console.progress_bar(f"measuring {title}".strip(), total=len(tasks) * len(held_out)) as bar:
        for number, task in enumerate(tasks):
            batches, samples = [], []
            for start in range(0, len(held_out), size):
                episodes = [(number, prompt) for prompt in held_out[start : start + size]]
                batches.append(trainer.rollout(episodes, generator, 0))
                sampled = describe(trainer, batches[-1])
                likeliest = best_guesses(trainer, episodes) if greedy else [{}] * len(episodes)
                samples += [sample | guess for sample, guess in zip(sampled, likeliest, strict=True)]
                bar.update(len(episodes))
            if trainer.s.must_end:
                fail_unfinished(samples)
            figures = reward_figures(samples, kl_price(trainer, number))
            measured["figures"][task] = figures | text_figures(trainer, batches, samples)
            measured["samples"] += samples
    return measured


def describe(trainer: "Trainer", batch: "Batch") -> list[Sample]:
    """Each episode of the latest batch as text, with its reward."""
    prompts = [prompt for _, prompt in batch.episodes]
    texts, responses = data.decode(prompts, batch.tokens, trainer.tokenizer, trainer.stop_at)
    columns: dict[str, list[Any]] = {
        "task": [trainer.s.tasks[task] for task, _ in batch.episodes],
        "prompt": [reward.plain_prompt(text) for text in texts],
        "response": responses,
        **{name: x.tolist() for name, x in as_reported(trainer, batch.scores[:, -1], batch.ended).items()},
        "hit": batch.hits.tolist(),
        "kl": batch.kl.tolist(),
        "ended": batch.ended.tolist(),
    }
    return as_samples(columns)


@torch.no_grad()
def best_guesses(trainer: "Trainer", episodes: list[data.Episode]) -> list[Sample]:
    """The responses of greedy decoding, which is how most people will run the model."""
    s, task = trainer.s, episodes[0][0]
    written = trainer.policy.generate(
        data.make_queries(episodes, trainer.controls),
        tokens=s.task_tokens[task] if s.task_tokens else s.response_tokens,
        stop_at=trainer.stop_at,
        tasks=torch.full((len(episodes),), task),
        greedy=True,
    )
    task_rewards, _ = trainer.score_responses(episodes, written.tokens)
    _, responses = data.decode([prompt for _, prompt in episodes], written.tokens, trainer.tokenizer, trainer.stop_at)
    earned = as_reported(trainer, task_rewards.to(trainer.device), written.ended)
    columns = {"response": responses, "ended": written.ended.tolist()} | {
        name: x.tolist() for name, x in earned.items()
    }
    return as_samples({f"greedy_{name}": column for name, column in columns.items()})


def as_samples(columns: dict[str, list[Any]]) -> list[Sample]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def fail_unfinished(samples: list[Sample]) -> None:
    """In place, give the responses that were cut off the worst reward among these samples, and the worst parts."""
    kinds = kinds_of(samples)
    for name in ["reward", *(f"part/{part}" for part in parts_of(samples))]:
        judged = [(sample, kind) for sample in samples for kind in kinds if not math.isnan(sample[kind + name])]
        worst = min((sample[kind + name] for sample, kind in judged), default=math.nan)
        for sample, kind in judged:
            if not sample[f"{kind}ended"]:
                sample[kind + name] = worst


def kinds_of(samples: list[Sample]) -> list[str]:
    """How the keys begin for each kind of response: the sampled one, and the greedy one if it was measured."""
    return ["", "greedy_"] if "greedy_reward" in samples[0] else [""]


def parts_of(samples: list[Sample]) -> list[str]:
    return [name.removeprefix("part/") for name in samples[0] if name.startswith("part/")]


def reward_figures(samples: list[Sample], kl_coef: float) -> dict[str, Any]:
    judged = [sample for sample in samples if not math.isnan(sample["reward"])]
    figures: dict[str, Any] = earnings(samples, "reward")
    figures |= mean_and_error("hit_rate", [sample["hit"] for sample in judged])
    figures |= mean_and_error("kl", [sample["kl"] for sample in samples])
    figures |= mean_and_error("objective", [sample["reward"] - kl_coef * sample["kl"] for sample in judged])
    if parts := parts_of(samples):
        figures["parts"] = {part: earnings(samples, f"part/{part}") for part in parts}
    return figures


def earnings(samples: list[Sample], name: str) -> dict[str, float]:
    """The figures of the reward or of one part, sampled and greedy, over the responses that it has judged."""
    figures: dict[str, float] = {}
    for kind in kinds_of(samples):
        figures |= mean_and_error(f"{kind}reward", [x[kind + name] for x in samples if not math.isnan(x[kind + name])])
    return figures


def mean_and_error(name: str, numbers: list[float]) -> dict[str, float]:
    count = len(numbers)
    mean = sum(numbers) / count if count else math.nan
    error = math.sqrt(sum((x - mean) ** 2 for x in numbers) / (count - 1) / count) if count > 1 else math.nan
    return {name: mean, f"{name}_se": error}


def text_figures(trainer: "Trainer", batches: list["Batch"], samples: list[Sample]) -> dict[str, float | None]:
    responses = [tokens for batch in batches for tokens in batch.tokens]
    ref_logprobs = torch.cat([batch.ref_logprobs[batch.mask] for batch in batches])
    count = len(samples)
    return {
        "distinct_2": distinct_2(responses),
        "perplexity": (-ref_logprobs.mean()).exp().item(),
        "response_length": len(ref_logprobs) / count,
        "cut_off_rate": sum(not sample["ended"] for sample in samples) / count if trainer.stop_at else math.nan,
        "empty_rate": sum(not sample["response"].strip() for sample in samples) / count,
    }


def distinct_2(responses: Sequence[Sequence[int]]) -> float | None:
    """The distinct share of all pairs of neighbouring tokens. It collapses when a policy games its reward."""
    pairs = [pair for tokens in responses for pair in itertools.pairwise(tokens)]
    return len(set(pairs)) / len(pairs) if pairs else None


@torch.no_grad()
def reward_has_changed(trainer: "Trainer", before: Measured) -> bool:
    """Whether a user has corrected the reward function since these samples were scored."""
    if not trainer.s.reward:  # a reward model is known by its hash
        return False
    for task in trainer.s.tasks:
        samples = [sample for sample in before["samples"] if sample["task"] == task]
        prompts = [prompt.text or sample["prompt"] for prompt, sample in zip(trainer.held_out, samples, strict=True)]
        cells = [prompt.cells for prompt in trainer.held_out]
        for kind in kinds_of(samples):
            now, _ = trainer.scorer(prompts, [x[f"{kind}response"] for x in samples], [task] * len(samples), cells)
            ended = torch.tensor([sample.get(f"{kind}ended", True) for sample in samples])
            for name, column in as_reported(trainer, now, ended).items():
                then = column.new_tensor([sample.get(kind + name, math.inf) for sample in samples])
                was_failed = ~ended & trainer.s.must_end & (column >= then)
                if not (was_failed | column.isclose(then, rtol=1e-4, atol=0, equal_nan=True)).all():
                    return True
    return False
