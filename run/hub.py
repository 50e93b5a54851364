"""Asking the model hub whether a default is to be had, and putting its failures in plain words."""

import errno
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from run.errors import Refusal

PATIENCE = 15  # seconds before a wait is explained
TIMEOUT = 60  # seconds before the hub counts as not answering
NO_NETWORK = "there is no network, or the hub is out of its reach"
REFUSED = {
    401: "the hub refuses it without a login (401)",
    403: "the hub refuses access to it (403)",
    404: "the hub doesn't have it (404)",
}


def reason_to_replace(name: str, *, dataset: bool) -> str | None:
    """Why a default must be replaced, or None to load it. A passing error is no reason: it ends the run."""
    if Path(name).exists():
        return None
    file, kind = ("README.md", "dataset") if dataset else ("config.json", "model")
    try:  # one request and no retries, where a loader would retry for minutes
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, file, repo_type=kind), timeout=TIMEOUT)
    except (OSError, huggingface_hub.errors.HTTPError) as error:
        cause = plain_cause(error) or str(error)
        cached = isinstance(huggingface_hub.try_to_load_from_cache(name, file, repo_type=kind), str)
        if cached and cause not in (REFUSED[401], REFUSED[404]):  # after those two, the loaders ignore the cache
            return None
        if cause in (NO_NETWORK, *REFUSED.values()):
            return cause
        raise Refusal(f"can't download {name}: {cause}") from error
    return None


def plain_cause(error: BaseException | None) -> str | None:
    """What went wrong with a download, which the libraries bury under errors of their own. None if it wasn't that."""
    dropped = None
    while error is not None:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # by name, since the hub's HTTP library varies
        number = getattr(error, "errno", None)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if "ProxyError" in kinds and (found := re.match(r"\d{3}\b", str(error))):
            status = int(found[0])
        if status:
            state = "is getting too many requests" if status == 429 else "has a fault"
            return REFUSED.get(status, f"the hub {state} ({status}): try again later")
        if number in (errno.ENOSPC, errno.EDQUOT):
            return "the disk is full: make room, or set HF_HOME to a folder on another one"
        if isinstance(error, socket.gaierror | ConnectionRefusedError | huggingface_hub.errors.OfflineModeIsEnabled):
            return NO_NETWORK
        if number in (errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH):
            return NO_NETWORK
        if "TimeoutException" in kinds:
            return "the hub didn't answer in time: try again, or set HF_HUB_OFFLINE=1 if you have no network"
        if kinds & {"ReadError", "WriteError", "RemoteProtocolError", "ConnectionResetError", "SSLEOFError"}:
            dropped = "the connection to the hub dropped: try again"
        error = error.__cause__ or error.__context__
    return dropped


@contextmanager
def waiting_for(name: str) -> Iterator[None]:
    """If this takes long, say what for."""
    what = f"Still loading {name}." if Path(name).exists() else f"Still waiting for {name} from the Hugging Face hub."
    timer = threading.Timer(PATIENCE, lambda: print(what, file=sys.stderr))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
