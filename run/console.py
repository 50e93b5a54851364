"""What the user sees: what a run is made of, the progress bar, samples, and the final table."""

import math
from pathlib import Path
from typing import Any

from tqdm import tqdm

from run.errors import flag, opposite_flag
from run.parallel import processes, rank

SETTLED = "tasks no_control prompt_tokens chat stop_at_eos response_tokens kl_coef score_every lam lr".split()


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


def introduce(config: dict[str, Any], folder: Path, *, prompts: int, distinct: int, query: str) -> None:
    """What this run is made of, now that every default is settled."""
    shared = f", {processes()} processes" if processes() > 1 else ""
    parts = {
        "device": f"{config['device']}, {config['precision']}{shared}",
        "model": config["model"],
        "reference": config["reference"],
        "reward": config["reward"] or f"{config['reward_model']} ({config['reward_form']} text)",
        "data": f"{config['data']} ({prompts:,} training prompts, {distinct:,} distinct)",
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
        say(show(sample))
    rewards = {name.removeprefix("reward/"): x for name, x in metrics.items() if name.startswith("reward/")}
    parts = [f"{task} {x:+.2f}" for task, x in rewards.items() if not math.isnan(x)]
    bar.set_postfix_str(", ".join([*parts, f"KL {metrics['kl']:z.1f}"]), refresh=False)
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
        empty = after[task]["empty_rate"]
        if empty > 0.2:
            print(f"Warning: {empty:.0%} of the {task} responses are empty. Check what the reward pays for no text.")
        if after[task]["cut_off_rate"] > 0:
            print(f"{after[task]['cut_off_rate']:.0%} of the {task} responses ran into the cap of --response-tokens.")
    print(f"\nPictures in {folder}:", ", ".join(sorted(path.name for path in folder.glob("*.png"))) or "none")
    if (folder / "model").is_dir():
        print(f"Model: {folder / 'model'}")


def show(sample: dict[str, Any]) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in f"{sample['prompt']}|{sample['response']}")
    return f"{sample['reward']:+6.2f} [{sample['task']}]{text}"
