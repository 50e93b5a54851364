"""The plumbing around a run: its folder, its log, its processes, its downloads and its command line.

There is no reinforcement learning in this file.
"""

import argparse
import dataclasses
import errno
import importlib.metadata
import io
import json
import logging
import math
import os
import platform
import signal
import sys
import time
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar

import huggingface_hub
import safetensors
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from tqdm import tqdm

T = TypeVar("T")
FORMAT = 1
FILES = ("config.json", "metrics.jsonl", "eval.json", "samples.jsonl", "tokens.json", "checkpoint.pt", "model")


# The run folder


class Folder:
    """A run's files. Only the first process writes, and `eval.json`, written last, marks a complete run."""

    def __init__(self, path: str | None, *, resume: bool) -> None:
        self.path, self.resume = Path(path or time.strftime(f"runs/%Y%m%d-%H%M%S-{os.getpid()}")), resume
        self.check_unused()

    def check_unused(self) -> None:
        if self.resume or rank() > 0:
            return
        if any(path.is_file() for path in (self.path, *self.path.parents)):
            raise ValueError(f"--out {self.path} can't be a folder: a file is in the way")
        if any((self.path / name).exists() for name in FILES):
            raise ValueError(f"{self.path} already holds a run: choose another --out, or continue it with --resume")

    @contextmanager
    def open(self, config: dict[str, Any]) -> Iterator[None]:
        """Start the run, or make sure that a resumed one still has its data."""
        if self.resume:
            if read_config(self.path)["prompts_sha256"] != config["prompts_sha256"]:
                raise ValueError(f"can't resume: the prompts from --data {config['data']} have changed")
        elif rank() == 0:
            self.check_unused()  # again, since loading takes a while
            self.path.mkdir(parents=True, exist_ok=True)
            versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
            gpu = torch.cuda.get_device_name() if config["device"].startswith("cuda") else None
            hardware = dict(
                machine=platform.platform(), gpu=gpu, threads=torch.get_num_threads(), processes=processes()
            )
            settings = {name: "inf" if value == math.inf else value for name, value in config.items()}
            extra = {"out": str(self.path), "versions": versions, "hardware": hardware}
            self.write("config.json", {"format": FORMAT} | settings | extra)
        try:
            yield
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f": continue with --resume {self.path}") from None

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
                policy.load_state_dict(saved.pop("policy"), strict=False)
                optimizer.load_state_dict(saved.pop("optimizer"))
            except Exception as error:
                raise ValueError(f"can't resume from {path}: {error!s:.200}") from error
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


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{folder} holds no run to resume: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{folder} is not a run of format {FORMAT}, which is what this version reads")
    return config


# What the user sees


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


def progress_bar(*, done: int, steps: int) -> tqdm:
    return tqdm(
        total=steps, initial=done, bar_format="{n}/{total} |{bar}| {remaining} left{postfix}", disable=rank() > 0
    )


def show_step(bar: tqdm, figures: dict[str, float], *, samples: list[dict[str, Any]]) -> None:
    for sample in {sample["task"]: sample for sample in samples}.values():
        say(show(sample))
    rewards = {name.removeprefix("reward/"): x for name, x in figures.items() if name.startswith("reward/")}
    parts = [f"{task} {x:+.2f}" for task, x in rewards.items() if not math.isnan(x)]
    bar.set_postfix_str(", ".join([*parts, f"KL {figures['kl']:z.1f}"]), refresh=False)
    bar.update()


def report(folder: Path, before: dict[str, Any], after: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    columns = {"reward": "+z.2f", "hit_rate": ".0%", "kl": "z.1f", "distinct_2": ".2f", "perplexity": ".0f"}
    width = max(len("held out"), *map(len, after))
    print(f"\n{'held out':<{width}}" + "".join(f"{name:>16}" for name in columns))
    for task in after:
        pairs = [(before[task][name], after[task][name], style) for name, style in columns.items()]
        cells = ["-" if None in (a, b) or math.isnan(b) else f"{a:{f}} -> {b:{f}}" for a, b, f in pairs]
        print(f"{task:<{width}}" + "".join(f"{cell:>16}" for cell in cells))
    print("\nThe best sample of each task:")
    for task in after:
        print(show(max((sample for sample in samples if sample["task"] == task), key=lambda x: x["reward"])))
    for task in after:
        variety = after[task]["distinct_2"]
        if variety is not None and variety < max(0.1, (before[task]["distinct_2"] or 0) / 2):
            print(f"Warning: {task} shows collapse (distinct_2 {variety:.2f}). Read its samples; raise --kl-coef.")
    print(f"\nPictures: {folder / 'rewards.png'}, training.png, tokens.png\nModel:    {folder / 'model'}")


def show(sample: dict[str, Any]) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in f"{sample['prompt']}|{sample['response']}")
    return f"{sample['reward']:+6.2f} [{sample['task']}]{text}"


def check_not_stuck(metrics: list[dict[str, Any]], *, max_ratio: float) -> None:
    if len(metrics) >= 5 and not any(row["updates"] for row in metrics[-5:]):
        ratio = metrics[-1]["largest_ratio"]
        cause = f"a ratio of {ratio:.3g} passes --max-ratio" if ratio > max_ratio else "the gradient is not finite"
        raise ValueError(f"every update of 5 steps running was skipped: {cause}. Try a lower --lr or --precision fp32")


# Devices and processes


def choose_hardware(name: str | None, precision: str | None) -> tuple[torch.device, str]:
    """The device and the precision. Under torchrun, also join the other processes."""
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and torch.cuda.is_available():  # from here on, "cuda" is this process's own GPU
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
        torch.ones(1, device=device).item()
    except Exception as error:
        raise ValueError(f"can't use --device {name}: {str(error).splitlines()[0]}") from error
    if processes() > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=10))
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return device, precision or ("bf16" if native else "fp32")


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if processes() > 1 else 0


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def my_share(rows: int, *, at_once: int) -> list[slice]:
    """This process's part of a batch, in pieces."""
    first, end = rows * rank() // processes(), rows * (rank() + 1) // processes()
    return [slice(start, min(start + at_once, end)) for start in range(first, end, at_once)]


def gather(pieces: list[list[Tensor]]) -> list[list[Tensor]]:
    """Every process's pieces, in the batch's order."""
    if processes() == 1:
        return pieces
    shares: list[Any] = [None] * processes()
    dist.all_gather_object(shares, [[tensor.cpu() for tensor in piece] for piece in pieces])
    return [piece for share in shares for piece in share]


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Let a step finish after Ctrl-C or SIGTERM. Yields a function that tells whether any process got one."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:  # a second Ctrl-C doesn't wait
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: any(piece[0] for piece in gather([[torch.tensor(bool(received))]]))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


# Downloads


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
        except Exception as error:  # a broken model file can raise anything
            if out_of_memory(error) or (isinstance(error, ValueError) and name in str(error)):
                raise
            raise ValueError(f"can't load {flag(setting)} {name}: {error}") from error


def shipped(name: str) -> str:
    """A file of ours: beside this one in a clone, and among the package's data files once installed."""
    beside = Path(__file__).parent / name
    if beside.exists():
        return str(beside)
    return next((str(f.locate()) for f in importlib.metadata.files("sentiment-ppo") or [] if f.name == name), name)


def absolute(name: str) -> str:
    """A local path is recorded whole, so that a run resumes from any folder. A hub name stays as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name


# The command line


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_flags(settings: type, argv: list[str] | None, *, description: str | None) -> dict[str, Any]:
    """The settings that were given as flags. Names, types and help come from the dataclass."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(
        description=description, formatter_class=layout, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    for field in dataclasses.fields(settings):
        kind = typing.get_type_hints(settings)[field.name]
        kind = typing.get_args(kind)[0] if field.default is None else kind  # X | None
        options: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": converter(kind)}
        if "choices" in field.metadata:
            options["choices"] = field.metadata["choices"]
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        suffix = "" if default is None or kind is bool else f" (default: {default})"
        parser.add_argument(flag(field.name), help=field.metadata["help"] + suffix, **options)
    given = vars(parser.parse_args(argv))
    if ":" in given.get("reward", ""):
        file, _, function = given["reward"].rpartition(":")
        given["reward"] = f"{absolute(file)}:{function}"
    return given


def converter(kind: Any) -> Any:
    def list_with_commas(text: str) -> tuple[Any, ...]:
        return tuple(typing.get_args(kind)[0](item.strip()) for item in text.split(","))

    return list_with_commas if typing.get_origin(kind) is tuple else kind


def check_setting(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    for x in value if isinstance(value, tuple) else [] if value is None else [value]:
        if x == "" or x not in rules.get("choices", [x]):
            raise ValueError(f"{flag(name)} can't be {x!r}")
        if not isinstance(x, str):
            least, above, most = rules.get("least", -math.inf), rules.get("above", -math.inf), rules.get("most", 1e30)
            if not (least <= x <= most and x > above):
                words = {"least": "at least", "above": "above", "most": "at most"}
                bounds = [f"{word} {rules[key]}" for key, word in words.items() if rules.get(key, math.inf) < math.inf]
                raise ValueError(f"{flag(name)} must be a number {' and '.join(bounds)}, not {x}")


def saved_settings(settings: type, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of the run to resume. A flag may repeat one of them, but not change it."""
    config, saved = read_config(Path(given["resume"])), {}
    for field in dataclasses.fields(settings):
        value = config.get(field.name, field.default)
        is_inf = value == "inf" and isinstance(field.default, float)
        saved[field.name] = tuple(value) if isinstance(value, list) else math.inf if is_inf else value
    saved |= {"resume": given["resume"], "out": absolute(given["resume"])}
    saved["data"] = given.get("data", saved["data"])  # it may have moved: its prompts are compared later
    for name, value in given.items():
        if saved[name] not in (value, absolute(value) if isinstance(value, str) else value):
            raise ValueError(f"can't resume with {flag(name)} {value}: the run has {saved[name]}")
    return saved


def out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "bad_alloc")  # only CUDA has a class of its own for it
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


@contextmanager
def command_line() -> Iterator[None]:
    """Keep the libraries quiet, and end on one plain line when the cause is not a bug of ours."""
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
        if rank() == 0:
            print(f"Stopped{interrupt}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if out_of_memory(error):
            sys.exit("error: out of memory: lower --minibatch-size, or else --response-tokens")
        if isinstance(error, dist.DistError) or (dist.is_initialized() and "gloo" in str(error)):
            sys.exit("error: another process has stopped, so this one stops too")
        if isinstance(error, ValueError | OSError | safetensors.SafetensorError):
            sys.exit("error: " + " ".join(str(error).split()))
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if dist.is_initialized():
        dist.destroy_process_group()
