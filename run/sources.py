"""Models and data by name, and what replaces a default that can't be downloaded."""

import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from run import hub
from run.errors import Refusal, is_bad_file, out_of_memory
from run.parallel import decided_by_first, rank
from run.settings import flag

T = TypeVar("T")


class Sources:
    """Loads models and data by name, and keeps a record of the names and of any replacement."""

    def __init__(self, defaults: dict[str, tuple[str, str]]) -> None:
        self.defaults = defaults
        self.names: dict[str, Any] = {}
        self.replacements: dict[str, dict[str, str]] = {}

    def load(self, setting: str, name: str | None, loader: Callable[[str], T]) -> T:
        name = self.default_or_replacement(setting) if name is None else name
        self.names[setting] = absolute(name)
        try:
            with hub.waiting_for(name):
                return loader(name)
        except Exception as error:
            if out_of_memory(error) or not is_bad_file(error):
                raise
            raise Refusal(f"can't load {flag(setting)} {name}: {cause_of(error, name)}") from error

    def default_or_replacement(self, setting: str) -> str:
        default, replacement = self.defaults[setting]
        with hub.waiting_for(default):
            why = decided_by_first(lambda: hub.reason_to_replace(default, dataset=setting == "data"))
        if why is None:
            return default
        self.replacements[setting] = {"default": default, "replacement": replacement, "why": why}
        if rank() == 0:
            print(f"Using {replacement}, because {default} can't be downloaded: {why}.", file=sys.stderr)
        return shipped(replacement) if replacement.endswith(".txt") else replacement


def cause_of(error: Exception, name: str) -> str:
    """A loader takes any name that isn't a model's folder for one on the hub, and blames the hub."""
    path = Path(name)
    if (path / "metrics.jsonl").exists():
        return f"that is a run: once it is complete, its model is {path / 'model'}"
    if path.exists():
        return str(error)
    if cause := hub.plain_cause(error):
        may_be_a_typo = cause in (hub.NO_NETWORK, *hub.REFUSED.values())
        return f"there is no such file or folder here, and {cause}" if may_be_a_typo else cause
    is_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2
    return "there is no such file or folder" if is_path else str(error)


def shipped(name: str) -> str:
    """A file of ours: at the top of a clone, and among the package's data files once installed."""
    beside = Path(__file__).parent.parent / name
    if beside.exists():
        return str(beside)
    return next((str(f.locate()) for f in importlib.metadata.files("sentiment-ppo") or [] if f.name == name), name)


def absolute(name: str) -> str:
    """A local path is recorded whole, so that a run resumes from any folder. A hub name stays as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name
