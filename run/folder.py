"""The run folder: its files, its lock and its checkpoint."""

import importlib.metadata
import json
import math
import os
import platform
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import torch
from torch import Tensor, nn

from run.errors import Refusal, out_of_memory
from run.parallel import processes, rank
from run.reports import say
from run.settings import flag

FORMAT = 1
FILES = ("config.json", "metrics.jsonl", "eval.json", "samples.jsonl", "tokens.json", "checkpoint.pt", "model")


class Folder:
    """A run's files. Only the first process writes, and `eval.json`, written last, marks a complete run."""

    def __init__(self, path: str | None, *, resume: bool) -> None:
        self.path = Path(path or time.strftime(f"runs/%Y%m%d-%H%M%S-{os.getpid()}"))
        self.resume = resume
        self.lock = filelock.FileLock(self.path / "lock")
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
        """Start the run, or make sure that a resumed one still has its models and data."""
        with self.locked():
            if self.resume:
                check_same_experiment(self.path, config)
            elif rank() == 0:
                self.check_unused()  # again, since loading takes a while
                self.write_config(config)
            try:
                yield
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f": continue with --resume {shlex.quote(str(self.path.absolute()))}") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second run out of the folder. The system frees the lock of a process that is killed."""
        if rank() > 0 or self.lock.is_locked:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(timeout=0)
        except filelock.Timeout:
            raise Refusal(f"{self.path} is in use by a run that is still going") from None
        try:
            yield
        finally:
            self.lock.release()
            (self.path / "lock").unlink(missing_ok=True)

    def write_config(self, config: dict[str, Any]) -> None:
        self.write("config.json", to_record(config, self.path))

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
                if out_of_memory(error) or isinstance(error, PermissionError):
                    raise
                advice = "put a good copy back, or delete it to start this run again from its first step"
                raise Refusal(f"can't resume: {path} is empty or damaged: {advice}") from error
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
    both = saved["optimizer"]["param_groups"], optimizer.param_groups
    sizes = [[len(group["params"]) for group in groups] for groups in both]
    return "the optimizer's parameters" if sizes[0] != sizes[1] else None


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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside a file, then swap: after a kill or a full disk the old file is still whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__context__:  # torch.save buries the disk's error under its own
            cause = cause.__context__
        raise OSError(f"can't write {path}: {cause}") from error
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent, ensure_ascii=False)
