"""config.json: what a run records of itself, how an older one is read, and whether a run may resume."""

import hashlib
import importlib.metadata
import json
import math
import platform
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from run.console import say
from run.parallel import processes
from run.refusal import Refusal, flag

FORMAT = 1
UNBOUNDED = ("clip", "value_clip", "max_grad_norm", "max_ratio")  # JSON has no infinity, so these may be "inf"
# What a run did, if it was stored before the key existed.
OLDER_RUNS: dict[str, Any] = {
    "raw_rewards": True,
    "task_tokens": None,
    "reference": None,
    "weights_sha256": {},
    "chat": False,
    "reward_form": "plain",
    "lora_rank": 0,
    "must_end": False,
    "max_prompt_tokens": 0,
    "prompt_rules": 1,
    "reward_scale": 1.0,  # its value head learned the rewards as they are
}
SCRIPTS = {"model": "train.py", "vectors": "examples/steer.py"}  # by what they train


def to_record(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of config.json: the settings, and what they ran on."""
    infinite = {name: "inf" for name in UNBOUNDED if config[name] == math.inf}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    hardware = {
        "machine": platform.platform(),
        "gpu": torch.cuda.get_device_name() if config["device"].startswith("cuda") else None,
        "threads": torch.get_num_threads(),
        "processes": processes(),
    }
    return {
        "format": FORMAT,
        **config,
        **infinite,
        "out": str(folder.resolve()),
        "versions": versions,
        "hardware": hardware,
    }


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config.json, with every key that a new one has."""
    if not folder.is_dir():
        raise Refusal(f"there is no run: the folder {folder.absolute()} doesn't exist")
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{folder} holds no run: can't read its config.json: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT or "prompts_sha256" not in config:
        raise Refusal(f"{folder} is not a run of format {FORMAT}, which is what this version reads")
    return migrate(config, folder) | {name: float(config[name]) for name in UNBOUNDED}


def migrate(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = OLDER_RUNS | config
    if config["preset"] == "neutral":  # the preset is gone, and the run has all of its values
        config["preset"] = None
    if "date" not in config:  # the file is written once, at the start
        config["date"] = datetime.fromtimestamp((folder / "config.json").stat().st_mtime).isoformat()
    if "trains" not in config:
        config["trains"] = what_it_trains(config, folder)
    return config


def what_it_trains(config: dict[str, Any], folder: Path) -> str | None:
    """For a run that didn't record it. None leaves it to the checkpoint, which fits only its own kind of policy."""
    if (folder / "checkpoint.pt").exists():
        return None
    if (folder / "model").exists():
        return "model"
    has_steering_recipe = config["lr"] > 2e-3 and not config["recall_weight"]  # such a rate ruins a model's own weights
    return "vectors" if has_steering_recipe or (folder / "vectors.pt").exists() else "model"


def check_same_experiment(folder: Path, config: dict[str, Any]) -> None:
    """Refuse to resume with another policy, other weights or other prompts. Other hardware only gets a note."""
    then, now = read_config(folder), to_record(config, folder)
    if then["trains"] not in (None, now["trains"]):
        raise Refusal(f"can't resume: {folder} was begun by {SCRIPTS[then['trains']]}, so continue it with that")
    for name, digest in then["weights_sha256"].items():
        if now["weights_sha256"][name] != digest:
            raise Refusal(f"can't resume: the weights of {flag(name)} {now[name]} have changed: put the old ones back")
    if then["prompts_sha256"] != now["prompts_sha256"]:
        raise Refusal(f"can't resume: the prompts from --data {now['data']} have changed")

    then, now = (record | record["hardware"] | record["versions"] for record in (then, now))
    names = ("device", "precision", "minibatch_size", "gpu", "threads", "processes", "torch", "transformers")
    changes = [f"{name} {then[name]} -> {now[name]}" for name in names if then[name] != now[name]]
    if changes:
        say(f"Note: the result won't be bit-identical to an unbroken run's ({', '.join(changes)}).")


def fingerprint(network: torch.nn.Module) -> str:
    """A hash of the weights, the same on any device and at either precision, whatever their names and order."""
    digests = []
    for weight in network.parameters():
        rounded = weight.detach().to("cpu", torch.bfloat16)
        digests.append(hashlib.sha256(rounded.flatten().view(torch.uint8).numpy().data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
