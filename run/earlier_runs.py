"""The settings that come from an earlier run: with --resume RUN, and with --model RUN/model."""

import os
from pathlib import Path
from typing import Any

import model
import plot
from run import device
from run.config import read_config
from run.files import absolute
from run.refusal import Refusal, flag
from run.reward_names import as_list, is_named, names_of, unnamed

# A resumed run may be given these anew. Its data may have moved, because the hash of the prompts is compared instead.
MOVABLE = ("data", "device", "precision", "minibatch_size")
# --model RUN/model takes every setting from RUN, but for these, and those that follow from one that is changed.
OF_THIS_JOB = ("model", "out", "resume", "seed", "device", "precision", "save_every", "preset")
SHAPING = ("score_every", "lam", "recall_weight")
OF_THE_REWARD = ("reward", "reward_model", "positive_label", "reward_form", "kl_coef", "reward_scale", *SHAPING)
FOLLOWS = {
    "data": ("text_column", "prompt_tokens", "min_chars", "max_prompts"),
    "reward": OF_THE_REWARD,
    "reward_model": OF_THE_REWARD,
    "tasks": ("no_control", "task_tokens", "kl_weights", "task_weights"),
    "algo": SHAPING,
    "score_every": SHAPING,
    "lora_rank": ("lr",),
    "chat": ("must_end",),
    "stop_at_eos": ("must_end",),
}


def run_of(model_name: str | None) -> Path | None:
    """RUN, if the name is RUN/model."""
    folder = Path(model_name or "").resolve()
    return folder.parent if folder.name == "model" and (folder.parent / "metrics.jsonl").exists() else None


def stored(folder: Path, names: list[str]) -> dict[str, Any]:
    """A run's settings. People share runs, so its reward files stay `unnamed` until the user names them."""
    config = read_config(folder)
    settings = {name: tuple(config[name]) if isinstance(config[name], list) else config[name] for name in names}
    return settings | {"reward": unnamed(settings["reward"])}


def inherited(chosen: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """For `--model RUN/model`, the settings that are taken from that run."""
    if not (folder := run_of(chosen.get("model"))):
        return {}
    run = stored(folder, names)
    given = {name for name, value in chosen.items() if value is not None}
    changed = {name for name in given if canonical(name, chosen[name]) != canonical(name, run[name])}
    left_out = {*OF_THIS_JOB, *given, *(follower for name in changed for follower in FOLLOWS.get(name, ()))}

    if run["prompt_tokens"] == 0 and "prompt_tokens" not in given:  # it has learned to answer whole prompts
        left_out.discard("prompt_tokens")
    if changed & {"reward", "reward_model"} and run["no_control"] and (run["reward"] or chosen.get("reward")):
        run["tasks"] = None if chosen.get("reward") else ("positive",)  # without a control, a task is its reward's name
    if read_config(folder)["prompt_rules"] < 2:  # it is older than these settings, and never chose them
        left_out |= {"must_end", "max_prompt_tokens"}
    run["reference"] = run["reference"] or run["model"]
    if run["kl_coef"] is None:  # it followed the reward, and goes on from where it ended
        run["kl_coef"] = last_kl_coef(folder)
    return {name: value for name, value in run.items() if name not in left_out}


def last_kl_coef(folder: Path) -> float | None:
    try:
        return plot.read(folder / "metrics.jsonl")[-1]["kl_coef"] or None
    except (ValueError, LookupError) as error:
        raise Refusal(f"{folder / 'metrics.jsonl'} is empty or damaged") from error


def resumed(folder: Path, given: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The settings with which a run goes on. A given one may repeat the run's own, but not change it."""
    config = read_config(folder)
    settings = stored(folder, names)
    if is_where_it_was_made(folder, config):
        settings["reward"] = tuple(config["reward"]) if isinstance(config["reward"], list) else config["reward"]
    settings |= on_this_machine(given.get("device") or settings["device"], settings["precision"])

    movable = {"resume", *MOVABLE, *config["weights_sha256"]}  # a model is known by its hash
    for name, value in given.items():
        same = [settings[name], str(folder)] if name == "out" else [settings[name]]
        if value is None:
            continue
        if name in movable or (name == "reward" and is_same_reward(value, settings["reward"])):
            settings[name] = value
        elif canonical(name, value) not in [canonical(name, other) for other in same]:
            raise Refusal(f"can't resume with {flag(name)} {value}: the run has {config[name]}")
    return settings


def is_where_it_was_made(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the run is at its own path, and names its reward files by whole paths that didn't come with it."""
    place = folder.resolve()
    files = [Path(spec.rpartition(":")[0]) for spec in as_list(config["reward"]) if is_named(spec)]
    elsewhere = all(file == file.resolve() and not file.is_relative_to(place) for file in files)
    return os.path.abspath(config["out"]) == str(place) and elsewhere


def on_this_machine(name: str, precision: str) -> dict[str, str]:
    """The run's device and precision, or the nearest that this machine has. Emulating bf16 is very slow."""
    name = model.best_device() if device.fault_of(name) else name
    name = "cpu" if device.fault_of(name) else name
    return {"device": name, "precision": precision if device.has_bf16(name) else "fp32"}


def is_same_reward(given: Any, its_own: Any) -> bool:
    """A file may have moved or been corrected, and a function can't be stored. So only the names are compared."""
    pairs = zip(as_list(given), names_of(given), names_of(its_own), strict=False)
    return len(as_list(given)) == len(as_list(its_own)) and all(callable(x) or new == old for x, new, old in pairs)


def canonical(name: str, value: Any) -> Any:
    """One spelling for what means the same: a path is whole, and off is None."""
    if name == "reward":
        return unnamed(value)
    return absolute(value) if isinstance(value, str) else value or None
