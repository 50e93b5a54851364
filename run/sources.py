"""Models and data by name, and what replaces a default that can't be downloaded."""

import errno
import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub

from run.errors import Refusal, is_bad_file, out_of_memory
from run.parallel import rank
from run.settings import flag

T = TypeVar("T")


class Sources:
    """Loads models and data by name, and keeps a record of the names and of any replacement."""

    def __init__(self, defaults: dict[str, tuple[str, str]]) -> None:
        self.defaults = defaults
        self.names: dict[str, Any] = {}
        self.replacements: dict[str, dict[str, str]] = {}

    def load(self, setting: str, name: str | None, loader: Callable[[str], T]) -> T:
        if name is None:
            default, name = self.defaults[setting]
            try:
                if not Path(default).exists():  # one small file first: without a network, a loader retries for long
                    file, kind = ("README.md", "dataset") if setting == "data" else ("config.json", "model")
                    huggingface_hub.hf_hub_download(default, file, repo_type=kind)
                self.names[setting] = absolute(default)
                return loader(default)
            except (OSError, huggingface_hub.errors.HTTPError) as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
                    raise
                why = str(error.__cause__ or error).strip().split("\n")[0][:100]
                self.replacements[setting] = {"default": default, "replacement": name, "why": why}
                if rank() == 0:
                    print(f"Using {name}, because {default} can't be downloaded: {why}", file=sys.stderr)
                name = shipped(name) if name.endswith(".txt") else name
        self.names[setting] = absolute(name)
        try:
            return loader(name)
        except Exception as error:
            if out_of_memory(error) or not is_bad_file(error):
                raise
            raise Refusal(f"can't load {flag(setting)} {name}: {error}") from error


def shipped(name: str) -> str:
    """A file of ours: at the top of a clone, and among the package's data files once installed."""
    beside = Path(__file__).parent.parent / name
    if beside.exists():
        return str(beside)
    return next((str(f.locate()) for f in importlib.metadata.files("sentiment-ppo") or [] if f.name == name), name)


def absolute(name: str) -> str:
    """A local path is recorded whole, so that a run resumes from any folder. A hub name stays as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name
