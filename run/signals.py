"""Stopping between two steps, so that no work is lost."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from run.errors import stop_signals
from run.parallel import gather


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Let a step finish after a signal to stop. Yields a function that tells whether any process got one."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:  # a second Ctrl-C doesn't wait
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in stop_signals()}
    try:
        yield lambda: any(piece[0] for piece in gather([[torch.tensor(bool(received))]]))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
