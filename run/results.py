"""What a run leaves behind: the model, one batch token by token, the samples, the figures and the pictures."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import plot
from run import console, parallel, verdict
from run.evaluation import Measured, Sample, describe, fail_unfinished, reward_figures
from run.folder import Folder
from run.metrics import kl_price

if TYPE_CHECKING:
    from train import Batch, Trainer


def save_model(trainer: "Trainer", folder: Folder) -> None:
    """The model, and one more batch of it token by token."""
    s = trainer.s
    batch = trainer.rollout(trainer.episodes(s.steps + 1), trainer.generator(s.steps + 1), s.score_every)
    if parallel.rank() == 0:
        tokens = max(s.response_tokens, 256) if s.chat else s.response_tokens  # an answer should end by itself
        trainer.policy.export(folder.path / "model", trainer.tokenizer, tokens=tokens, stop_at=trainer.stop_at)
        folder.write("tokens.json", trace(trainer, batch))


def save_results(trainer: "Trainer", folder: Folder, before: Measured, after: Measured) -> None:
    if parallel.rank() > 0:
        return
    warnings = []
    for number, task in enumerate(trainer.s.tasks):
        figures = [phase["figures"][task] for phase in (before, after)]
        old, new = ([sample for sample in phase["samples"] if sample["task"] == task] for phase in (before, after))
        if trainer.s.must_end:  # one worst reward for both, or its luck would look like a change
            fail_unfinished(old + new)
            for phase_figures, samples in zip(figures, (old, new), strict=True):
                phase_figures |= reward_figures(samples, kl_price(trainer, number))
        if after is not before:
            figures[1]["verdict"] = verdict.verdict(old, new)
            for part, its_figures in figures[1].get("parts", {}).items():
                its_figures["verdict"] = verdict.verdict(old, new, f"part/{part}")
        if sign := verdict.collapse(figures, old, new, by_rule=bool(trainer.s.reward)):
            warnings.append(f"Warning: {task} shows collapse ({sign}). Read its samples; raise --kl-coef.")
    if trainer.s.reward:
        drop_false_hits(before, after, must_end=trainer.s.must_end)

    folder.write("samples.jsonl", [*as_rows(trainer, before, "before"), *as_rows(trainer, after, "after")])
    try:
        plot.draw_run(folder.path)
    except Exception as error:  # no picture is worth a run, and plot.py repeats the error in full
        print(f"Warning: a picture failed ({error!r}). To try again: python plot.py {folder.path}", file=sys.stderr)
    folder.complete({"before": before["figures"], "after": after["figures"]})
    console.note_cut_texts(trainer.scorer)
    console.report(folder.path, {"after": after} if after is before else {"before": before, "after": after}, warnings)


def drop_false_hits(before: Measured, after: Measured, *, must_end: bool) -> None:
    """A function has hits only if all its rewards are 0 or 1. If all are 0, that may just as well be its best."""
    samples = before["samples"] + after["samples"]
    hits = {sample["hit"] for sample in samples if not math.isnan(sample["reward"])}
    mostly_failed = must_end and sum(sample["ended"] for sample in samples) < len(samples) / 2
    if hits <= {0, 1} and (mostly_failed or any(sample["reward"] > 0 for sample in samples)):
        return
    for sample in samples:
        sample["hit"] = math.nan
    for figures in (*before["figures"].values(), *after["figures"].values()):
        figures |= {name: math.nan for name in figures if name.startswith("hit_rate")}


def as_rows(trainer: "Trainer", measured: Measured, phase: str) -> Iterator[Sample]:
    """The samples, with the columns that the reward read. A column whose name is one of ours becomes column/NAME."""
    text_columns = str(trainer.s.text_column).split(",")
    for sample, prompt in zip(measured["samples"], itertools.cycle(trainer.held_out)):
        cells = {name: cell for name, cell in prompt.cells.items() if name not in text_columns}
        row = sample | {"phase": phase}
        yield row | {f"column/{name}" if name in row else name: cell for name, cell in cells.items()}


def trace(trainer: "Trainer", batch: "Batch") -> list[dict[str, Any]]:
    """Token by token, for each task, the episodes that hold its highest and its lowest advantage."""
    task_rewards = trainer.rewards(batch, 0)
    rewards = trainer.rewards(batch, trainer.kl_coef)
    penalties = rewards - task_rewards
    advantages, _ = trainer.advantages(batch, rewards)
    scale = trainer.unit  # back to the reward's own units
    columns = dict(
        task_reward=task_rewards, kl_penalty=penalties, value=scale * batch.values, advantage=scale * advantages
    )
    chosen = []
    for task in batch.tasks.unique():
        own = (batch.tasks == task).nonzero()[:, 0]
        chosen += [int(own[advantages[own].amax(1).argmax()]), int(own[advantages[own].amin(1).argmin()])]
    episodes = describe(trainer, batch)
    for row in chosen:
        episodes[row]["reward"] = batch.scores[row, -1].item()
        numbers = {name: column[row, batch.mask[row]].tolist() for name, column in columns.items()}
        episodes[row]["tokens"] = [
            {"text": trainer.tokenizer.decode([token])} | {name: numbers[name][t] for name in numbers}
            for t, token in enumerate(batch.tokens[row])
        ]
    return [episodes[row] for row in dict.fromkeys(chosen)]
