"""A whole run: load, measure, train with checkpoints, measure again, and write the results."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import plot
import reward
from run.errors import Refusal, stop_signals
from run.folder import Folder, read_config
from run.parallel import gather, rank
from run.reports import introduce, progress_bar, report, say, show_step
from run.settings import Settings


def whole_run(s: Settings, load: Callable[[Settings], tuple[Any, dict[str, Any]]]) -> Path:
    """Returns the run's folder. `load` gives the trainer and its config.json."""
    folder = Folder(s.resume or s.out, resume=bool(s.resume))
    with ExitStack() as stack:
        if s.resume:
            if folder.is_complete():
                return folder.path
            read_config(folder.path)  # refuses a folder that holds no run
            stack.enter_context(folder.locked())  # before the models take their time and memory
        trainer, config = load(s)
        stack.enter_context(folder.open(config))
        introduce(trainer, config, folder.path)
        progress = folder.load_checkpoint(trainer.policy, trainer.optimizer)
        if progress is None:
            say(f"Measuring the model on {len(trainer.held_out)} held-out prompts.")
            progress = {"metrics": [], "kl_coef": trainer.kl_coef, "before": trainer.evaluate("before")}
        if trainer.s.steps:
            loop(trainer, folder, progress)
            finish(trainer, folder, progress["before"])
        elif rank() == 0:
            only_measured = [sample | {"phase": "after"} for sample in progress["before"]["samples"]]
            write_results(folder, progress["before"], progress["before"] | {"samples": only_measured})
    return folder.path


def loop(trainer: Any, folder: Folder, progress: dict[str, Any]) -> None:
    """The steps that are still to do. `progress` holds all that a checkpoint needs beside the weights and Adam."""
    s = trainer.s
    log, idle_steps = progress["metrics"], 0
    trainer.kl_coef = progress["kl_coef"]
    with progress_bar(done=len(log), steps=s.steps) as bar, defer_interrupts() as interrupted:
        for step in range(len(log) + 1, s.steps + 1):
            start = time.perf_counter()
            batch, metrics = trainer.step(step)
            seconds = time.perf_counter() - start + (log[-1]["seconds"] if log else 0)

            log.append({"step": step, "episodes": step * s.batch_size, "seconds": seconds} | metrics)
            folder.log(log[-1])
            show_step(bar, metrics, samples=trainer.describe(batch) if step % 10 == 0 else [])
            check_not_stuck(log, max_ratio=s.max_ratio)
            idle_steps = idle_steps + 1 if reward.all_alike(batch.scores[:, -1], batch.tasks) else 0
            if idle_steps == 3:
                say("Warning: the reward gives no signal: for 3 steps, all responses to a task have earned the same.")
            stop = interrupted()
            if stop or step == s.steps or (s.save_every and step % s.save_every == 0):
                folder.save_checkpoint(trainer.policy, trainer.optimizer, progress | {"kl_coef": trainer.kl_coef})
            if stop:
                raise KeyboardInterrupt


def finish(trainer: Any, folder: Folder, before: dict[str, Any]) -> None:
    s = trainer.s
    say("Measuring the trained model.")
    after = trainer.evaluate("after")
    one_more = trainer.collect(trainer.episodes(s.steps + 1), trainer.generator(s.steps + 1), s.score_every)
    if rank() == 0:
        export = folder.path / "model"
        trainer.policy.export(export, trainer.tokenizer, tokens=s.response_tokens, stop_at=trainer.stop_at)
        folder.write("tokens.json", trainer.trace(one_more))
        write_results(folder, before, after)


def write_results(folder: Folder, before: dict[str, Any], after: dict[str, Any]) -> None:
    folder.write("samples.jsonl", before["samples"] + after["samples"])
    try:
        plot.draw_run(folder.path)
    except Exception as error:  # no picture is worth a run, and plot.py repeats the error in full
        print(f"Warning: a picture failed ({error!r}). To try again: python plot.py {folder.path}", file=sys.stderr)
    folder.complete({"before": before["figures"], "after": after["figures"]})
    report(folder.path, before["figures"], after["figures"], after["samples"])


def check_not_stuck(metrics: list[dict[str, Any]], *, max_ratio: float) -> None:
    if len(metrics) >= 5 and not any(row["updates"] for row in metrics[-5:]):
        ratio = metrics[-1]["largest_ratio"]
        cause = f"a ratio of {ratio:.3g} passes --max-ratio" if ratio > max_ratio else "the gradient is not finite"
        raise Refusal(f"every update was skipped for 5 steps in a row: {cause}. Try a lower --lr or --precision fp32")


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Let a step finish after a signal to stop. Yields a function that tells whether any process got one."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:  # a second Ctrl-C doesn't wait
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in stop_signals()}
    try:
        yield lambda: any(gather([received]))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
