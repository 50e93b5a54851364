"""The run folder: its files, its checkpoint, and the settings that a resumed run takes from it."""

import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor, nn

from run.errors import Refusal
from run.files import replacing, to_json
from run.parallel import processes, rank
from run.settings import OLD_BEHAVIOUR, flag, plain
from run.sources import absolute

FORMAT = 1
FILES = ("config.json", "metrics.jsonl", "eval.json", "samples.jsonl", "tokens.json", "checkpoint.pt", "model")


class Folder:
    """A run's files. Only the first process writes, and `eval.json`, written last, marks a complete run."""

    def __init__(self, path: str | None, *, resume: bool) -> None:
        self.path = Path(path or time.strftime(f"runs/%Y%m%d-%H%M%S-{os.getpid()}"))
        self.resume = resume
        self.check_unused()

    def check_unused(self) -> None:
        if self.resume or rank() > 0:
            return
        if any(path.is_file() for path in (self.path, *self.path.parents)):
            raise Refusal(f"--out {self.path} can't be a folder: a file is in the way")
        if any((self.path / name).exists() for name in FILES) and not self.never_started():
            raise Refusal(f"{self.path} already holds a run: choose another --out, or continue it with --resume")

    def never_started(self) -> bool:
        """Whether the folder is that of a run which ended before its first step, and so has nothing to lose."""
        written = [name for name in FILES if (self.path / name).exists() and (self.path / name).stat().st_size]
        try:
            return written == ["config.json"] and "prompts_sha256" in read_config(self.path)
        except Refusal:  # someone else's config.json
            return False

    @contextmanager
    def open(self, config: dict[str, Any]) -> Iterator[None]:
        """Start the run, or make sure that a resumed one still has its data."""
        with ExitStack() as stack:
            if rank() == 0:
                stack.enter_context(self.locked())
            if self.resume:
                if read_config(self.path)["prompts_sha256"] != config["prompts_sha256"]:
                    raise Refusal(f"can't resume: the prompts from --data {config['data']} have changed")
            elif rank() == 0:
                self.check_unused()  # again, since loading takes a while
                self.write_config(config)
            try:
                yield
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f": continue with --resume {self.path}") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second run out of the folder. The system frees the lock of a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / "lock", timeout=0).acquire()
        except filelock.Timeout:
            raise Refusal(f"{self.path} is in use by a run that is still going") from None
        try:
            with lock:
                yield
        finally:
            (self.path / "lock").unlink(missing_ok=True)

    def write_config(self, config: dict[str, Any]) -> None:
        settings = {name: "inf" if value == math.inf else value for name, value in config.items()}
        versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
        hardware = {
            "machine": platform.platform(),
            "gpu": torch.cuda.get_device_name() if config["device"].startswith("cuda") else None,
            "threads": torch.get_num_threads(),
            "processes": processes(),
        }
        extra = {"out": str(self.path), "versions": versions, "hardware": hardware}
        self.write("config.json", {"format": FORMAT} | settings | extra)

    def log(self, figures: dict[str, Any]) -> None:
        if rank() == 0:
            with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(to_json(figures) + "\n")

    def write(self, name: str, value: Any) -> None:
        with replacing(self.path / name) as file:
            lines = map(to_json, value) if name.endswith(".jsonl") else [to_json(value, indent=2)]
            file.writelines(f"{line}\n".encode() for line in lines)

    def save_checkpoint(self, policy: nn.Module, optimizer: torch.optim.Optimizer, progress: dict[str, Any]) -> None:
        if rank() == 0:
            with replacing(self.path / "checkpoint.pt") as file:
                torch.save({"policy": changing(policy), "optimizer": optimizer.state_dict()} | progress, file)

    def load_checkpoint(self, policy: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        """Restore the weights and Adam, and return the rest. Metrics of later steps are dropped, to be made again."""
        saved, path = None, self.path / "checkpoint.pt"
        if self.resume and path.exists():
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:  # a damaged file can raise anything
                raise Refusal(f"can't resume from {path}: {error!s:.200}") from error
            if misfit := find_misfit(saved, policy, optimizer):
                raise Refusal(f"can't resume: {path} doesn't fit this model and code, because of {misfit}")
            optimizer.load_state_dict(saved.pop("optimizer"))
            policy.load_state_dict(saved.pop("policy"), strict=False)  # it lacks the frozen weights
        if rank() == 0:
            self.write("metrics.jsonl", saved["metrics"] if saved else [])
        return saved

    def complete(self, figures: dict[str, Any]) -> None:
        self.write("eval.json", figures)
        self.remove_checkpoint()

    def is_complete(self) -> bool:
        complete = (self.path / "eval.json").exists()
        if complete and rank() == 0:
            self.remove_checkpoint()
            print(f"{self.path} is already complete.")
        return complete

    def remove_checkpoint(self) -> None:
        for name in ("checkpoint.pt", "checkpoint.pt.partial"):
            (self.path / name).unlink(missing_ok=True)


def changing(policy: nn.Module) -> dict[str, Tensor]:
    """What training changes. Frozen weights come from the original model again."""
    frozen = {name for name, p in policy.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return {name: tensor for name, tensor in policy.state_dict().items() if name not in frozen}


def find_misfit(saved: Any, policy: nn.Module, optimizer: torch.optim.Optimizer) -> str | None:
    """What keeps a checkpoint from loading whole, if anything."""
    for part in ("policy", "optimizer", "metrics"):
        if not isinstance(saved, dict) or part not in saved:
            return f"its missing {part}"
    theirs = {name: tensor.shape for name, tensor in saved["policy"].items()}
    ours = {name: tensor.shape for name, tensor in changing(policy).items()}
    if differing := theirs.items() ^ ours.items():
        return f"the weight {min(differing)[0]}"
    sizes = [
        [len(group["params"]) for group in x] for x in (saved["optimizer"]["param_groups"], optimizer.param_groups)
    ]
    return "the optimizer's parameters" if sizes[0] != sizes[1] else None


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Refusal(f"{folder} holds no run to resume: {error}") from error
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
    saved["data"] = given.get("data", saved["data"])  # it may have moved: its prompts are compared later
    for name, value in given.items():
        if saved[name] not in (plain(name, value), absolute(value) if isinstance(value, str) else value):
            raise Refusal(f"can't resume with {flag(name)} {value}: the run has {saved[name]}")
    return saved
