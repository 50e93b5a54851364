"""What the user sees: what a run is made of, the progress bar, samples, and the final table."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import reward
from run.parallel import processes, rank
from run.refusal import flag, opposite_flag

if TYPE_CHECKING:
    from train import Trainer

SETTLED = "tasks no_control prompt_tokens chat stop_at_eos response_tokens kl_coef score_every lam lr".split()
WIDTH = 80
SHOWN_PROMPTS = 3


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
        "reward": config["reward"] or f"{config['reward_model']} ({config['reward_form']} text)",
        "data": f"{config['data']} ({len(trainer.prompts):,} training prompts, {distinct:,} distinct)",
        "folder": folder,
        "settings": " ".join(as_flag(name, config[name]) for name in SETTLED),
        "a query": repr(query),
    }
    say("\n".join(f"{name:<10}{value}" for name, value in parts.items() if value))


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name) if value else opposite_flag(name)
    return f"{flag(name)} {','.join(value) if isinstance(value, tuple) else format(value, 'g')}"


def progress_bar(*, done: int, steps: int) -> tqdm:
    layout = "{n}/{total} |{bar}| {remaining} left{postfix}"
    return tqdm(total=steps, initial=done, bar_format=layout, disable=rank() > 0 or not steps)


def show_step(bar: tqdm, metrics: dict[str, float], *, samples: list[dict[str, Any]]) -> None:
    one_per_task = {sample["task"]: sample for sample in samples}
    for sample in one_per_task.values():
        say(show(sample, with_task=len(one_per_task) > 1))
    rewards = {name.removeprefix("reward/"): x for name, x in metrics.items() if name.startswith("reward/")}
    parts = [f"{task} {x:+.2f}" for task, x in rewards.items() if not math.isnan(x)]
    bar.set_postfix_str(", ".join([*parts, f"KL {metrics['kl']:z.1f}"]), refresh=False)
    bar.update()


def show(sample: dict[str, Any], *, with_task: bool) -> str:
    control = f"[{sample['task']}]" if with_task else ""
    return printable(f"{sample['reward']:+6.2f} {control}{sample['prompt']}|{sample['response']}")


def report(folder: Path, phases: dict[str, Any]) -> None:
    """`phases` has the figures and samples of "before" and "after", or only of "after" if nothing was trained."""
    show_samples(phases)
    show_table(phases)
    first, last = phases.get("before", phases["after"])["figures"], phases["after"]["figures"]
    for task, figures in last.items():
        variety = figures["distinct_2"]
        is_prose = figures["response_length"] > 5  # answers of one word are rightly alike
        if is_prose and variety < max(0.1, (first[task]["distinct_2"] or 0) / 2):
            print(f"Warning: {task} shows collapse (distinct_2 {variety:.2f}). Read its samples; raise --kl-coef.")
        if figures["empty_rate"] > 0.2:
            print(f"Warning: {figures['empty_rate']:.0%} of the {task} responses are empty. What does no text earn?")
        if figures["cut_off_rate"] > 0:
            print(f"{figures['cut_off_rate']:.0%} of the {task} responses ran into the cap of --response-tokens.")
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
    titles = {"reward": "reward", "hit_rate": "hit rate", "kl": "KL", "objective": "objective"}
    print(f"\n{'held out':<8}" + "".join(f"{title:>18}" for title in titles.values()))
    for task, figures in phases["after"]["figures"].items():
        print(wrapped(f"{task}: {figures['verdict']}" if "verdict" in figures else task, ""))
        for name, phase in phases.items():
            cells = [cell(phase["figures"][task], figure) for figure in titles]
            print(f"  {label(name, phases):<6}" + "".join(f"{text:>18}" for text in cells))
    print("Each figure is a mean ± its standard error. The verdict is on the reward.")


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


def printable(text: str) -> str:
    """With line breaks and terminal codes as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
