"""Time the training step: episodes per second, time per stage, peak memory, and use of the machine.

python experiments/benchmark.py [FLAGS]    takes the flags of train.py; it times --steps (default: 5), after a warm-up
"""

import collections
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo
import train
from run.errors import command_line
from run.flags import parse


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second in a large square product: the median of 15."""
    size = 2048 if device.type == "cpu" else 8192
    x, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(15):
        start = now()
        torch.mm(x, x)
        times.append(now() - start)
    return 2 * size**3 / sorted(times)[7]


def count_operations(trainer: train.Trainer) -> list[int]:
    """Collects the operations of every weight-matrix product from now on. Attention's own are left out."""
    counts: list[int] = []

    def count(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        # Backward repeats the product for the input's gradient, and again for the weight's if that is trained.
        passes = 1 + output.requires_grad * (1 + layer.weight.requires_grad)
        counts.append(2 * inputs[0].shape[-1] * output.numel() * passes)

    for network in (trainer.policy, trainer.reference, getattr(trainer.scorer, "model", torch.nn.Identity())):
        for layer in network.modules():
            if type(layer).__name__ in ("Linear", "Conv1D"):
                layer.register_forward_hook(count)
    return counts


def main() -> None:
    trainer = train.load(parse(["--steps", "5", *sys.argv[1:]]))[0]
    s, stages = trainer.s, collections.defaultdict[str, float](float)

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            start = now()
            result = function(*args, **options)
            stages[stage] += now() - start
            return result

        return wrapper

    trainer.step(1)
    for stage, owner, name in (
        ("sample", trainer.policy, "generate"),
        ("reference", trainer.reference, "forward"),
        ("score", trainer, "score"),
        ("advantages", trainer, "advantages"),
        ("update", ppo, "update"),
    ):
        setattr(owner, name, timed(stage, getattr(owner, name)))
    operations, seconds, rates = count_operations(trainer), 0.0, []
    for step in range(1, s.steps + 1):
        start = now()
        trainer.step(step)
        seconds += now() - start
        # Measured between the steps, because a shared machine's speed drifts.
        rates.append(matmul_rate(trainer.device, torch.bfloat16 if s.precision == "bf16" else torch.float32))

    print(f"{s.model} on {s.device} in {s.precision}, {torch.get_num_threads()} threads")
    for stage, total in (stages | {"other": seconds - sum(stages.values())}).items():
        print(f"{stage:>10} {total / s.steps:7.2f} s per step")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu = f", and {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU" if trainer.device.type == "cuda" else ""
    print(f"peak memory: {peak / 1e9:.2f} GB{gpu}")
    ours, best = sum(operations) / seconds, sum(rates) / len(rates)
    print(f"matrix products: {ours / 1e9:.0f} GFLOP/s, {ours / best:.0%} of the {best / 1e9:.0f} measured here")
    print(f"episodes per second: {s.steps * s.batch_size / seconds:.2f}")


if __name__ == "__main__":
    with command_line():
        main()
