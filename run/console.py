"""What the user sees: what a run is made of, the progress bar, samples, and the final table."""

import itertools
import math
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from tqdm import tqdm

import model
import reward
from run.parallel import processes, rank
from run.refusal import flag, opposite_flag, printable
from run.reward_names import as_list

if TYPE_CHECKING:
    from run.defaults import Settled
    from run.evaluation import Measured
    from train import Trainer

SETTLED = """tasks no_control prompt_tokens chat stop_at_eos must_end response_tokens
kl_coef algo batch_size score_every lam lr""".split()
WIDTH = 80
SHOWN_PROMPTS = 3
PATIENCE = 9  # seconds of silence, at most
MOSTLY_CUT_OFF = 0.9


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


def introduce(trainer: "Trainer", config: dict[str, Any], folder: Path) -> None:
    """What this run is made of, now that every default is settled."""
    distinct = len({prompt.question for prompt in trainer.prompts})
    query = trainer.tokenizer.decode(trainer.controls[0] + trainer.prompts[0].tokens)
    shared = f", {processes()} processes" if processes() > 1 else ""
    parts = {
        "device": f"{config['device']}, {config['precision']}{shared}",
        "model": config["model"],
        "reference": config["reference"],
        "reward": ", ".join(as_list(config["reward"])) or f"{config['reward_model']} ({config['reward_form']} text)",
        "data": f"{config['data']} ({len(trainer.prompts):,} training prompts, {distinct:,} distinct)",
        "folder": folder,
        "settings": " ".join(as_flag(name, config[name]) for name in SETTLED if config[name] is not None),
        "adapters": f"on {adapted_share(trainer.policy):.0%} of the blocks' weights"
        if trainer.policy.adapters
        else None,
        "a query": repr(query),
    }
    say("\n".join(printable(f"{name:<10}{value}") for name, value in parts.items() if value))


def adapted_share(policy: model.Policy) -> float:
    """Adapters reach linear layers alone, and so not the experts of a mixture."""
    lm = policy.lm
    outside = [module for module in lm.modules() if isinstance(module, nn.Embedding)] + [lm.get_output_embeddings()]
    blocks = {weight for weight in lm.parameters() if weight.dim() > 1} - {module.weight for module in outside}
    return sum(weight.numel() for weight in policy.original_weights) / sum(weight.numel() for weight in blocks)


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name) if value else opposite_flag(name)
    return f"{flag(name)} {','.join(value) if isinstance(value, tuple) else value}"


@contextmanager
def progress_bar(title: str, *, total: int, done: int = 0) -> Iterator[tqdm]:
    """Its clock runs on while a slow step keeps it waiting."""
    layout = "{desc} {n}/{total} |{bar}| {elapsed}, {remaining} left{postfix}"
    with tqdm(desc=title, total=total, initial=done, bar_format=layout, disable=rank() > 0 or not total) as bar:
        with repeating(bar.refresh):
            yield bar


def waiting(text: str) -> AbstractContextManager[None]:
    """If this takes long, say what for."""
    return repeating(lambda: print(text, file=sys.stderr) if rank() == 0 else None)


@contextmanager
def repeating(action: Callable[[], object]) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(PATIENCE):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def warn_of_cut_offs(s: "Settled", measured: "Measured") -> None:
    share = min(figures["cut_off_rate"] for figures in measured["figures"].values())
    if s.must_end and share >= MOSTLY_CUT_OFF:
        say(cut_off_warning(share))


def cut_off_warning(share: float) -> str:
    return f"Warning: {share:.0%} of the answers are cut off, and so earn the worst reward. Raise --response-tokens."


def show_step(bar: tqdm, metrics: dict[str, float], *, samples: list[dict[str, Any]]) -> None:
    one_per_task = {sample["task"]: sample for sample in samples}
    for sample in one_per_task.values():
        say(show(sample, with_task=len(one_per_task) > 1))
    rewards = {name.removeprefix("reward/"): x for name, x in metrics.items() if name.startswith("reward/")}
    parts = [f"{task} {x:+.2f}" for task, x in rewards.items() if not math.isnan(x)]
    bar.set_postfix_str(printable(", ".join([*parts, f"KL {metrics['kl']:z.1f}"])), refresh=False)
    bar.update()


def show(sample: dict[str, Any], *, with_task: bool) -> str:
    control = f"[{sample['task']}]" if with_task else ""
    return printable(f"{sample['reward']:+6.2f} {control}{sample['prompt']}|{sample['response']}")


def report(folder: Path, phases: dict[str, Any], warnings: list[str]) -> None:
    """`phases` has the figures and samples of "before" and "after", or only of "after" if nothing was trained."""
    show_samples(phases)
    show_table(phases)
    notes = []
    for task, figures in phases["after"]["figures"].items():
        if figures["empty_rate"] > 0.2:
            notes.append(
                f"Warning: {figures['empty_rate']:.0%} of the {task} responses are empty. What does no text earn?"
            )
        if figures["cut_off_rate"] > 0:
            notes.append(
                f"{figures['cut_off_rate']:.0%} of the {task} responses ran into the cap of --response-tokens."
            )
    for line in warnings + notes:
        print(printable(line))
    print(f"\nPictures in {folder}:", ", ".join(sorted(path.name for path in folder.glob("*.png"))) or "none")
    if (folder / "model").is_dir():
        print(f"Model: {folder / 'model'}")


def note_cut_texts(scorer: reward.Scorer) -> None:
    if isinstance(scorer, reward.Classifier) and scorer.longest == scorer.tokenizer.model_max_length:
        say(f"The classifier reads {scorer.longest} tokens: longer texts have lost their beginning.")


def show_samples(phases: dict[str, Any]) -> None:
    """The first held-out prompts, whose order is that of their hashes and owes nothing to their rewards."""
    tasks = list(phases["after"]["figures"])
    count = len(phases["after"]["samples"]) // len(tasks)  # each task has the same prompts, in the same order
    for row in range(min(SHOWN_PROMPTS, count)):
        print()
        for number, task in enumerate(tasks):
            samples = {name: phase["samples"][number * count + row] for name, phase in phases.items()}
            control = f"[{task}]" if len(tasks) > 1 else ""
            print(wrapped(control + samples["after"]["prompt"], ""))
            for name, sample in samples.items():
                print(wrapped(sample["response"].strip(" "), f"  {label(name, phases):<7}{sample['reward']:+6.2f}  "))


def show_table(phases: dict[str, Any]) -> None:
    last = phases["after"]["figures"]
    titles = {
        "reward": "reward",
        "greedy_reward": "greedy",
        "hit_rate": "hit rate",
        "kl": "KL",
        "objective": "objective",
    }
    if not any("greedy_reward" in figures for figures in last.values()):
        del titles["greedy_reward"]
    header = ["held out", *titles.values()]
    tables = {
        task: [
            [f"  {label(name, phases)}", *(cell(phase["figures"][task], x) for x in titles)]
            for name, phase in phases.items()
        ]
        for task in last
    }
    widths = [max(map(len, column)) for column in zip(header, *itertools.chain(*tables.values()), strict=True)]
    gap = " " * max(1, (WIDTH - sum(widths)) // len(titles))

    def line(cells: list[str]) -> str:
        return gap.join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]).rstrip()

    print("\n" + line(header))
    for task, figures in last.items():
        print(wrapped(f"{task}: {figures['verdict']}" if "verdict" in figures else task, ""))
        print(*map(line, tables[task]), sep="\n")
        for part, its_figures in figures.get("parts", {}).items():
            print(wrapped(f"{part}: {its_figures['verdict']}" if "verdict" in its_figures else part, "  "))
            for name, phase in phases.items():
                cells = [cell(phase["figures"][task]["parts"][part], x) if "reward" in x else "" for x in titles]
                print(line([f"  {label(name, phases)}", *cells]))
    print("Each figure is a mean ± its standard error. The verdict is on the reward.")
    if "greedy_reward" in titles:
        print("Greedy is the reward when the model always takes its likeliest token.")


def cell(figures: dict[str, Any], name: str) -> str:
    mean, error = (math.nan if figures.get(key) is None else figures[key] for key in (name, f"{name}_se"))
    if math.isnan(mean):
        return "-"
    size = max(abs(figures["reward"]), figures.get("reward_se") or 0)
    ordinary = size == 0 or 0.005 <= size < 1000  # the objective is in the reward's units
    style = {"hit_rate": ".0%", "kl": "z.1f"}.get(name, "z.2f" if ordinary else ".1e")
    return f"{mean:{style}}" if math.isnan(error) else f"{mean:{style}} ± {error:{style.replace('1e', '0e')}}"


def label(name: str, phases: dict[str, Any]) -> str:
    return name if len(phases) > 1 else ""


def wrapped(text: str, beginning: str) -> str:
    indent = " " * len(beginning)
    return textwrap.fill(printable(text), WIDTH, initial_indent=beginning, subsequent_indent=indent) or beginning
