"""A run's config.json: what it records, and what a resumed run takes from it and must match."""

import dataclasses
import importlib.metadata
import json
import math
import platform
from pathlib import Path
from typing import Any

import torch

from run.display import say
from run.errors import Refusal
from run.parallel import processes
from run.settings import OLD_BEHAVIOUR, flag, plain
from run.sources import absolute

FORMAT = 1
# A resumed run may be given these anew. Data may have moved: its prompts are compared instead.
MOVABLE = ("data", "device", "precision")


def to_record(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of config.json: the settings, and what they ran on."""
    settings = {name: "inf" if value == math.inf else value for name, value in config.items()}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    hardware = {
        "machine": platform.platform(),
        "gpu": torch.cuda.get_device_name() if config["device"].startswith("cuda") else None,
        "threads": torch.get_num_threads(),
        "processes": processes(),
    }
    return {"format": FORMAT} | settings | {"out": str(folder), "versions": versions, "hardware": hardware}


def read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise Refusal(f"there is no run to resume: the folder {folder.absolute()} doesn't exist")
    try:
        config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise Refusal(f"{folder} holds no run to resume: it has no config.json") from None
    except (OSError, ValueError) as error:
        raise Refusal(f"{folder} holds no run to resume: can't read its config.json: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise Refusal(f"{folder} is not a run of format {FORMAT}, which is what this version reads")
    return config


def saved_settings(settings: type, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of the run to resume. A flag may repeat one of them, but not change it."""
    config = OLD_BEHAVIOUR | read_config(Path(given["resume"]))
    saved = {}
    for field in dataclasses.fields(settings):
        value = config.get(field.name, field.default)
        is_inf = value == "inf" and isinstance(field.default, float)
        saved[field.name] = math.inf if is_inf else plain(field.name, value)
    saved |= {"resume": given["resume"], "out": absolute(given["resume"])}
    saved |= {name: given[name] for name in MOVABLE if name in given}
    for name, value in given.items():
        if saved[name] not in (plain(name, value), absolute(value) if isinstance(value, str) else value):
            raise Refusal(f"can't resume with {flag(name)} {value}: the run has {saved[name]}")
    return saved


def check_same_experiment(folder: Path, config: dict[str, Any]) -> None:
    """Refuse to resume on other weights or prompts. Other hardware only rounds differently, and gets a note."""
    then, now = read_config(folder), to_record(config, folder)
    for name, digest in then.get("weights_sha256", {}).items():  # the first release recorded none
        if now.get("weights_sha256", {}).get(name, digest) != digest:
            raise Refusal(f"can't resume: the weights of {flag(name)} {now[name]} have changed: put the old ones back")
    if then["prompts_sha256"] != now["prompts_sha256"]:
        raise Refusal(f"can't resume: the prompts from --data {now['data']} have changed")
    then, now = (record | record.get("hardware", {}) | record.get("versions", {}) for record in (then, now))
    names = ("device", "precision", "gpu", "threads", "processes", "torch", "transformers")
    if changes := [f"{name} {then.get(name)} -> {now[name]}" for name in names if then.get(name) != now[name]]:
        say(f"Note: the result won't be bit-identical to an unbroken run's ({', '.join(changes)}).")
