"""A user's reward function: loading FILE.py:FUNCTION, and calling it."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reward import Text, plain_prompt
from run import parallel
from run.refusal import Refusal


class Function:
    """A user's reward. It returns a number for each completion, and is given the lists that it asks for by name:
    `prompts`, `completions`, `tasks`, and any column of the data.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.names = [p.name for p in named]
        self.columns = [name for name in self.names if name not in ("prompts", "completions", "tasks")]
        self.needed_columns = [p.name for p in named if p.name in self.columns and p.default is p.empty]

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[str], tasks: Sequence[str], cells: Sequence[dict] = ()
    ) -> tuple[Tensor, Tensor]:
        """Task rewards and hits, both (batch,). A reward of 1 is a hit and 0 a miss; of any other it isn't known."""
        rows = list(zip(prompts, completions, tasks, cells or [{}] * len(tasks), strict=True))
        rewards = parallel.by_share(self.call, rows)
        hits = rewards.where((rewards == 0) | (rewards == 1), torch.nan)
        return rewards, hits

    def call(self, rows: list[tuple]) -> Tensor:
        prompts, completions, tasks, cells = zip(*rows, strict=True)
        lists: dict[str, list] = {
            "prompts": [plain_prompt(prompt) for prompt in prompts],
            "completions": list(completions),
            "tasks": list(tasks),
        }
        for column in self.columns:
            if any(column in row for row in cells):
                lists[column] = [row.get(column) for row in cells]
        asked_for = {name: values for name, values in lists.items() if self.takes_any or name in self.names}
        try:
            rewards = torch.as_tensor(self.function(**asked_for), dtype=torch.float32).detach()
        except (Exception, SystemExit) as error:
            raise Refusal(f"the reward {self.name} gave no numbers: {located(error, self.name)}") from error
        if rewards.shape != (len(tasks),):
            raise Refusal(
                f"the reward {self.name} returned the shape {list(rewards.shape)} for {len(tasks)} completions"
            )
        if not rewards.isfinite().all():
            raise Refusal(f"the reward {self.name} returned NaN or infinity")
        return rewards


def load_function(spec: str) -> Function:
    """The reward of `FILE.py:FUNCTION`."""
    file, _, name = spec.rpartition(":")
    module_spec = importlib.util.spec_from_file_location("own_reward", file)
    if module_spec is None or module_spec.loader is None:
        raise Refusal(f"--reward takes FILE.py:FUNCTION, not {spec!r}")
    module = sys.modules["own_reward"] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(Path(file).parent))  # so that it can import its neighbours
    try:
        module_spec.loader.exec_module(module)
        return Function(getattr(module, name), spec)
    except (Exception, SystemExit) as error:
        raise Refusal(f"can't load the reward {spec}: {located(error, spec)}") from error


def located(error: BaseException, spec: str) -> str:
    """The error, after the last line that it passed through in the file of `FILE.py:FUNCTION`."""
    file = Path(spec.rpartition(":")[0]).name
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == file]
    return (f"line {lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"
