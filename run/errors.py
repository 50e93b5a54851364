"""How a command ends: one plain line for bad input, and a traceback for a bug."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import safetensors
import torch
import torch.distributed as dist
import transformers

import data
import model
import plot
import reward
from run.streams import forgiving_output


class Refusal(ValueError):
    """Bad input, not a bug."""


# Each stage file has a class of its own, because it must work when copied alone.
REFUSALS = (Refusal, data.Refusal, model.Refusal, plot.Refusal, reward.Refusal)


def out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "allocate memory", "bad_alloc")  # only CUDA has a class of its own for it
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def arose_in(error: BaseException, *functions: str) -> bool:
    return any(frame.name in functions for frame in traceback.extract_tb(error.__traceback__))


def is_bad_file(error: BaseException) -> bool:
    """A broken model or data set can raise anything, so an error is judged by where it arose."""
    return isinstance(error, OSError) or arose_in(error, "from_pretrained", "load_dataset")


def one_line(error: Exception) -> str | None:
    """What to tell the user, or None for a bug."""
    if out_of_memory(error) and not isinstance(error, REFUSALS):
        if arose_in(error, "load") and not arose_in(error, "calibrate"):
            return "out of memory while loading: free some, or use a smaller --model or --reward-model"
        return "out of memory: lower --minibatch-size, or else --response-tokens"
    if isinstance(error, dist.DistError) or (dist.is_initialized() and "gloo" in str(error)):
        return "another process has stopped, so this one stops too"
    if isinstance(error, (*REFUSALS, OSError, safetensors.SafetensorError)):
        return " ".join(str(error).split())
    return None


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, a polite kill, and a closed terminal, unless nohup has said to ignore that."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextmanager
def command_line() -> Iterator[None]:
    """Keep the libraries quiet, and end on one plain line when the cause is not a bug."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or old .bin models are downloaded twice
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # on Linux, large CPU tensors then cost far fewer page faults
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stop_signals()}
    with forgiving_output():
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(f"Stopped{interrupt}", file=sys.stderr)
            sys.exit(130)
        except Exception as error:
            if (line := one_line(error)) is None:
                raise
            sys.exit(f"error: {line}")
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    if dist.is_initialized():
        dist.destroy_process_group()
