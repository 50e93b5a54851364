"""The run folder: its files and its checkpoint."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from run.config import check_same_experiment, read_config, to_record
from run.errors import out_of_memory
from run.evaluation import Measured
from run.files import claimed, replacing, to_json
from run.held_out import TRAINED_ON, digest
from run.parallel import rank
from run.refusal import Refusal

if TYPE_CHECKING:
    from train import Trainer

FILES: tuple[str, ...] = ("config.json", "metrics.jsonl", "eval.json", "samples.jsonl", "tokens.json", "checkpoint.pt")
FILES += ("model", "vectors.pt", "rewards.png", "training.png", "tokens.png")


class Folder:
    """A run's files. Only the first process writes, and `eval.json`, written last, marks a complete run."""

    def __init__(self, *, out: str | None, resume: str | None) -> None:
        self.path = Path(resume or out or time.strftime(f"runs/%Y%m%d-%H%M%S-{os.getpid()}"))
        self.resume = bool(resume)
        self.started = self.resume

    @contextmanager
    def open(self) -> Iterator[None]:
        """Claim the folder, before the models take their time and memory."""
        with claimed(self.path) if rank() == 0 else nullcontext():
            if rank() == 0 and not self.resume and self.is_taken():
                raise Refusal(f"{self.path} already holds a run: choose another --out, or continue it with --resume")
            try:
                yield
            except KeyboardInterrupt:
                advice = f": continue with --resume {shlex.quote(str(self.path.absolute()))}"
                raise KeyboardInterrupt(advice if self.started else "") from None

    def is_taken(self) -> bool:
        """Whether there is anything to lose. A run that ended before its first step has left only its config.json."""
        written = [name for name in FILES if (self.path / name).exists() and (self.path / name).stat().st_size]
        if written != ["config.json"]:
            return bool(written)
        try:
            read_config(self.path)
        except Refusal:  # someone else's config.json
            return True
        return False

    def start(self, trainer: "Trainer", config: dict[str, Any]) -> None:
        """Record a new run, or make sure that a resumed one still has its models and data."""
        if self.resume:
            check_same_experiment(self.path, config)
        elif rank() == 0:
            record = dict(config)
            earlier = record.pop("trained_on_earlier")
            self.write("config.json", to_record(record, self.path))
            self.write(TRAINED_ON, {"earlier": earlier, "own": sorted(set(map(digest, trainer.prompts)))})
        self.started = True

    def log(self, figures: dict[str, Any]) -> None:
        if rank() == 0:
            with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(to_json(figures) + "\n")

    def write(self, name: str, value: Any) -> None:
        with replacing(self.path / name) as file:
            lines = map(to_json, value) if name.endswith(".jsonl") else [to_json(value, indent=2)]
            file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)

    def save_checkpoint(self, trainer: "Trainer", before: Measured, log: list[dict[str, Any]]) -> None:
        if rank() == 0:
            weights = {"policy": changing(trainer.policy), "optimizer": trainer.optimizer.state_dict()}
            progress = {"before": before, "metrics": log, "kl_coef": trainer.kl_coef, "spreads": trainer.spreads}
            with replacing(self.path / "checkpoint.pt") as file:
                torch.save(weights | progress, file)

    def read_checkpoint(self, trainer: "Trainer") -> dict[str, Any]:
        """What `restore` takes. It is empty if there is none. Metrics of later steps are dropped, to be made again."""
        saved: dict[str, Any] = {}
        path = self.path / "checkpoint.pt"
        if self.resume and path.exists():
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:  # a damaged file can raise anything
                if out_of_memory(error) or isinstance(error, PermissionError):
                    raise
                advice = "put a good copy back, or delete it to start this run again from its first step"
                raise Refusal(f"can't resume: {path} is empty or damaged: {advice}") from error
            if misfit := find_misfit(saved, trainer.policy, trainer.optimizer):
                raise Refusal(f"can't resume: {path} doesn't fit this model and code, because of {misfit}")
        if rank() == 0:
            self.write("metrics.jsonl", saved.get("metrics", []))
        return saved

    def complete(self, figures: dict[str, Any]) -> None:
        self.write("eval.json", figures)
        self.remove_checkpoint()

    def is_complete(self) -> bool:
        complete = self.resume and (self.path / "eval.json").exists()
        if complete and rank() == 0:
            self.remove_checkpoint()
            print(f"{self.path} is already complete.")
        return complete

    def remove_checkpoint(self) -> None:
        for name in ("checkpoint.pt", "checkpoint.pt.partial"):
            (self.path / name).unlink(missing_ok=True)


def restore(trainer: "Trainer", checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Put the trainer where it was, and return the metrics so far."""
    if "policy" not in checkpoint:
        return []
    trainer.optimizer.load_state_dict(checkpoint.pop("optimizer"))
    trainer.policy.load_state_dict(checkpoint.pop("policy"), strict=False)  # it lacks the frozen weights
    trainer.kl_coef = checkpoint["kl_coef"]
    trainer.spreads = checkpoint.get("spreads", [])  # an older run has none, and a fixed unit
    return checkpoint["metrics"]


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
