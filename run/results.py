"""What a run leaves behind: the model, one batch token by token, the samples, the figures and the pictures."""

import sys
from typing import TYPE_CHECKING, Any

import plot
from run import console, parallel
from run.evaluation import describe, verdict
from run.folder import Folder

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


def save_results(folder: Folder, before: dict[str, Any], after: dict[str, Any]) -> None:
    if parallel.rank() > 0:
        return
    samples = [sample | {"phase": "before"} for sample in before["samples"]]
    samples += [sample | {"phase": "after"} for sample in after["samples"]]
    folder.write("samples.jsonl", samples)
    try:
        plot.draw_run(folder.path)
    except Exception as error:  # no picture is worth a run, and plot.py repeats the error in full
        print(f"Warning: a picture failed ({error!r}). To try again: python plot.py {folder.path}", file=sys.stderr)
    figures = {"before": before["figures"], "after": after["figures"]}
    if after is not before:
        for task in after["figures"]:
            old, new = ([x["reward"] for x in phase["samples"] if x["task"] == task] for phase in (before, after))
            figures["after"][task]["verdict"] = verdict(old, new)
    folder.complete(figures)
    console.report(folder.path, {"after": after} if after is before else {"before": before, "after": after})


def trace(trainer: "Trainer", batch: "Batch") -> list[dict[str, Any]]:
    """Token by token, for each task, the episodes that hold its highest and its lowest advantage."""
    task_rewards = trainer.rewards(batch, 0)
    penalties = trainer.rewards(batch, trainer.kl_coef) - task_rewards
    advantages, _ = trainer.advantages(batch, trainer.rewards(batch, trainer.kl_coef))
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
        numbers = {name: column[row, batch.mask[row]].tolist() for name, column in columns.items()}
        episodes[row]["tokens"] = [
            {"text": trainer.tokenizer.decode([token])} | {name: numbers[name][t] for name in numbers}
            for t, token in enumerate(batch.tokens[row])
        ]
    return [episodes[row] for row in dict.fromkeys(chosen)]
