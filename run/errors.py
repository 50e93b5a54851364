"""How a command ends: one plain line for bad input, and a traceback for a bug."""

import io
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


class Refusal(ValueError):
    """Bad input, not a bug."""


# Each stage file has a class of its own, because it must work when copied alone.
REFUSALS = (Refusal, data.Refusal, model.Refusal, plot.Refusal, reward.Refusal)


def out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "bad_alloc")  # only CUDA has a class of its own for it
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def is_bad_file(error: BaseException) -> bool:
    """A broken model or data set can raise anything, so an error is judged by where it arose."""
    functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    return isinstance(error, OSError) or bool(functions & {"from_pretrained", "load_dataset"})


@contextmanager
def command_line() -> Iterator[None]:
    """Keep the libraries quiet, and end on one plain line when the cause is not a bug."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or old .bin models are downloaded twice
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # on Linux, large CPU tensors then cost far fewer page faults
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every character
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    previous = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"Stopped{interrupt}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if out_of_memory(error) and not isinstance(error, Refusal):
            sys.exit("error: out of memory: lower --minibatch-size, or else --response-tokens")
        if isinstance(error, dist.DistError) or (dist.is_initialized() and "gloo" in str(error)):
            sys.exit("error: another process has stopped, so this one stops too")
        if isinstance(error, (*REFUSALS, OSError, safetensors.SafetensorError)):
            sys.exit("error: " + " ".join(str(error).split()))
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if dist.is_initialized():
        dist.destroy_process_group()
