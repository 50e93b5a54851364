"""Models and data by name, and the fallback for a default that can't be downloaded."""

import errno
import importlib.metadata
import os
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.utils import httpx

from run.console import waiting
from run.errors import out_of_memory
from run.files import absolute
from run.parallel import decided_by_first, rank
from run.refusal import Refusal, flag
from run.settings import DEFAULTS

T = TypeVar("T")
TIMEOUT = 60  # seconds before the hub counts as not answering
NO_NETWORK = "there is no network, or the hub is out of its reach"
DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, ConnectionResetError, ssl.SSLEOFError)
REFUSED = {
    401: "the hub refuses it without a login (401)",
    403: "the hub refuses access to it (403)",
    404: "the hub doesn't have it (404)",
}


class Sources:
    """Loads models and data by name, and keeps a record of the names and of any fallback."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self.replacements: dict[str, dict[str, str]] = {}

    def load(self, setting: str, name: str | None, loader: Callable[[str], T]) -> T:
        """A loader calls libraries within `library_errors`. Any other error is a refusal or a bug."""
        name = self.default_or_replacement(setting) if name is None else name
        self.names[setting] = absolute(name)
        try:
            with waiting_for(name):
                return loader(name)
        except Exception as error:
            if out_of_memory(error.__cause__ or error):
                raise Refusal(f"out of memory while loading {flag(setting)} {name}: free some") from error
            if isinstance(error, OSError):
                raise Refusal(f"can't load {flag(setting)} {name}: {cause_of(error, name)}") from error
            raise

    def default_or_replacement(self, setting: str) -> str:
        default, replacement = DEFAULTS[setting]
        with waiting_for(default):
            why = decided_by_first(lambda: reason_to_replace(default, dataset=setting == "data"))
        if why is None:
            return default
        self.replacements[setting] = {"default": default, "replacement": replacement, "why": why}
        if rank() == 0:
            print(f"Using {replacement}, because {default} can't be downloaded: {why}.", file=sys.stderr)
        return shipped(replacement) if replacement.endswith(".txt") else replacement


@contextmanager
def library_errors() -> Iterator[None]:
    """Around a library's loader. The hub and its files can raise anything, and none of it is a bug of ours."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or a model in a .bin file is downloaded twice
    try:
        yield
    except Exception as error:
        raise OSError(error) from error


def reason_to_replace(name: str, *, dataset: bool) -> str | None:
    """Why a default needs its fallback, or None to load it. A temporary error is no reason: it ends the run."""
    if Path(name).exists():
        return None
    file, kind = ("README.md", "dataset") if dataset else ("config.json", "model")
    try:  # one request and no retries, where a loader would retry for minutes
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, file, repo_type=kind), timeout=TIMEOUT)
    except (OSError, huggingface_hub.errors.HTTPError) as error:
        cause = plain_cause(error) or str(error)
        if cause not in (REFUSED[401], REFUSED[404]) and is_cached(name, dataset):  # those two bypass the cache
            return None
        if cause in (NO_NETWORK, *REFUSED.values()):
            return cause
        raise Refusal(f"can't download {name}: {cause}") from error
    return None


def is_cached(name: str, dataset: bool) -> bool:
    """Whether a download got as far as the files that it fetches last."""
    if dataset:
        import datasets  # which has no way to load from its cache alone

        return any(Path(datasets.config.HF_DATASETS_CACHE, name.replace("/", "___")).glob("*/*/*/dataset_info.json"))
    parts = [("model.safetensors", "pytorch_model.bin"), ("tokenizer.json", "vocab.json", "vocab.txt")]
    return all(any(isinstance(huggingface_hub.try_to_load_from_cache(name, x), str) for x in part) for part in parts)


def plain_cause(error: BaseException | None) -> str | None:
    """What went wrong with a download, which the libraries bury under errors of their own. None if it wasn't that."""
    dropped = None
    while error is not None:
        number = getattr(error, "errno", None)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, httpx.ProxyError):
            return f"a proxy on the way to the hub answers: {error}. Set HF_HUB_OFFLINE=1 if you have no network"
        if status == 401 and huggingface_hub.get_token():
            return "the hub rejects your token (401): renew it with `hf auth login`, or unset HF_TOKEN"
        if status:
            state = "is getting too many requests" if status == 429 else "has a fault"
            lasting = REFUSED.get(status, f"the hub, or a proxy on the way, denies the request ({status})")
            return f"the hub {state} ({status}): try again later" if status in (408, 429) or status >= 500 else lasting
        if number in (errno.ENOSPC, errno.EDQUOT):
            return "the disk is full: make room, or set HF_HOME to a folder on another one"
        offline = socket.gaierror | ConnectionRefusedError | huggingface_hub.errors.OfflineModeIsEnabled
        if isinstance(error, offline) or number in (errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH):
            return NO_NETWORK
        if isinstance(error, httpx.TimeoutException):
            return "the hub didn't answer in time: try again, or set HF_HUB_OFFLINE=1 if you have no network"
        if isinstance(error, DROPPED):
            dropped = "the connection to the hub dropped: try again"
        error = error.__cause__ or error.__context__
    return dropped


def cause_of(error: Exception, name: str) -> str:
    """A loader takes any name that isn't a model's folder for one on the hub, and blames the hub."""
    path = Path(name)
    if (path / "metrics.jsonl").exists():
        return f"that is a run: once it is complete, its model is {path / 'model'}"
    if (path / "adapter_config.json").exists():
        return "it is a LoRA adapter: merge it into its base model first"
    if path.exists():
        return str(error)
    if cause := plain_cause(error):
        may_be_a_typo = cause in (NO_NETWORK, *REFUSED.values())
        return f"there is no such file or folder here, and {cause}" if may_be_a_typo else cause
    is_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2
    return "there is no such file or folder" if is_path else str(error)


def waiting_for(name: str) -> AbstractContextManager[None]:
    return waiting(
        f"Still loading {name}." if Path(name).exists() else f"Still waiting for {name} from the Hugging Face hub."
    )


def shipped(name: str) -> str:
    """A file of ours: at the top of a clone, and among the package's data files once installed."""
    beside = Path(__file__).parent.parent / name
    if beside.exists():
        return str(beside)
    return next((str(f.locate()) for f in importlib.metadata.files("sentiment-ppo") or [] if f.name == name), name)
