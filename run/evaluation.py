"""What is measured on the held-out prompts, before and after training."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

import data
import reward
from run import console
from run.metrics import kl_price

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
    """Each episode as text, with its reward."""
    prompts = [prompt for _, prompt in batch.episodes]
    texts, responses = data.decode(prompts, batch.tokens, trainer.tokenizer, trainer.stop_at)
    columns: dict[str, list[Any]] = {
        "task": [trainer.s.tasks[task] for task, _ in batch.episodes],
        "prompt": [reward.plain_prompt(text) for text in texts],
        "response": responses,
        "reward": batch.scores[:, -1].tolist(),
        "hit": batch.hits.tolist(),
        "kl": batch.kl.tolist(),
        "ended": batch.ended.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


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
    rows = zip(responses, task_rewards.tolist(), written.ended.tolist(), strict=True)
    return [dict(greedy_response=text, greedy_reward=earned, greedy_ended=ended) for text, earned, ended in rows]


def fail_unfinished(samples: list[Sample]) -> None:
    """In place, give the responses that were cut off the worst reward among these samples."""
    kinds = [kind for kind in ("", "greedy_") if f"{kind}reward" in samples[0]]
    worst = min(sample[f"{kind}reward"] for sample in samples for kind in kinds)
    for sample, kind in itertools.product(samples, kinds):
        if not sample[f"{kind}ended"]:
            sample[f"{kind}reward"] = worst


def reward_figures(samples: list[Sample], kl_coef: float) -> dict[str, float]:
    columns = {
        "reward": [sample["reward"] for sample in samples],
        "hit_rate": [sample["hit"] for sample in samples],
        "kl": [sample["kl"] for sample in samples],
        "objective": [sample["reward"] - kl_coef * sample["kl"] for sample in samples],
    }
    if "greedy_reward" in samples[0]:
        columns["greedy_reward"] = [sample["greedy_reward"] for sample in samples]
    figures = {}
    for name, numbers in columns.items():
        figures[name], figures[f"{name}_se"] = mean_and_error(numbers)
    return figures


def mean_and_error(numbers: list[float]) -> tuple[float, float]:
    mean = sum(numbers) / len(numbers)
    variance = sum((x - mean) ** 2 for x in numbers) / (len(numbers) - 1) if numbers[1:] else math.nan
    return mean, math.sqrt(variance / len(numbers))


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
        for kind in [kind for kind in ("", "greedy_") if f"{kind}reward" in samples[0]]:
            now, _ = trainer.scorer(prompts, [x[f"{kind}response"] for x in samples], [task] * len(samples), cells)
            for sample, earned in zip(samples, now.tolist(), strict=True):
                was_failed = trainer.s.must_end and not sample[f"{kind}ended"] and earned >= sample[f"{kind}reward"]
                if not was_failed and not math.isclose(earned, sample[f"{kind}reward"], rel_tol=1e-4):
                    return True
    return False
