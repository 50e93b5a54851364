"""Output that may go away, as when a pipe's reader stops or the terminal closes, without ending the run."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class Forgiving:
    """A stream whose text is discarded from the moment that it can't be written."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()  # so that a log file keeps up with the run
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


@contextmanager
def forgiving_output() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every character
    out: Any = Forgiving(sys.stdout)
    err: Any = Forgiving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
