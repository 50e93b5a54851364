"""A user's reward functions: called as their authors expect, and added up."""

import asyncio
import copy
import functools
import inspect
import shlex
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reward import Text, plain_prompt
from run import parallel
from run.refusal import Refusal
from run.reward_files import load_functions, located
from run.reward_names import as_list, is_named, names_of
from run.rows import fold

OURS = ("prompts", "completions", "tasks")
Response = tuple[Text, str, str, dict[str, Any]]  # its prompt, completion, task and cells


def load_rewards(setting: object) -> "Rewards":
    rewards = as_list(setting)
    if missing := [x[1:-1] for x in rewards if not callable(x) and not is_named(x)]:
        if not all(".py:" in spec for spec in missing):
            raise Refusal(f"the run's reward {missing[0]} was given in Python: give it again, in Settings(reward=...)")
        flags = " ".join(f"--reward {shlex.quote(spec)}" for spec in missing)
        raise Refusal(f"the run's reward is Python code, which runs only if you name it. If you trust it, add {flags}")
    from_files = load_functions(list(filter(is_named, rewards)))
    functions = {}
    for name, x in zip(names_of(setting), rewards, strict=True):
        functions[name] = Function(x, name) if callable(x) else Function(from_files[x], x)
    return Rewards(functions)


class Rewards:
    """The sum of some functions, as a `reward.Scorer`."""

    def __init__(self, functions: dict[str, "Function"]) -> None:
        self.functions = functions  # by the name under which each is logged
        self.parts = torch.zeros(0, len(functions))  # what each gave in the latest call, and NaN for None

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[str], tasks: Sequence[str], cells: Sequence[dict] = ()
    ) -> tuple[Tensor, Tensor]:
        """Task rewards and hits, both (batch,). A hit earns 1 from each function. Beside 0 and 1, it isn't known."""
        cells = cells or [{} for _ in tasks]
        responses = list(zip(prompts, completions, tasks, cells, strict=True))
        self.parts = torch.stack([parallel.by_share(f, responses) for f in self.functions.values()], dim=1)
        judged = ~self.parts.isnan()
        hits = self.parts.where(judged, 1).prod(1).where(judged.any(1), torch.nan)

        # A prompt is known by its cells, of which each has its own.
        rivals = [[(task, id(row)) for task, row in zip(tasks, cells, strict=True)], tasks]
        task_rewards = torch.stack([filled(part, rivals) for part in self.parts.T]).sum(0)
        known = ((self.parts == 0) | (self.parts == 1) | ~judged).all(1)
        return task_rewards, filled(hits, rivals).where(known, torch.nan)


def filled(part: Tensor, rivals: list[Sequence[Any]]) -> Tensor:
    """Where a function has no say, the mean of the response's nearest rivals, which is neither credit nor blame.

    A 0 would be one or the other, depending on the function's zero. `rivals` are ways to group, the narrowest first.
    """
    result = part.clone()
    for keys in rivals:
        for key in {keys[row] for row in result.isnan().nonzero()[:, 0].tolist()}:
            own = torch.tensor([other == key for other in keys])
            result[own & result.isnan()] = part[own].nanmean()
    return result.nan_to_num(0.0)


class Function:
    """It is given the lists that it names: those of `OURS`, and any column of the data. With **kwargs it gets all."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.names = [p.name for p in named]
        self.columns = [name for name in self.names if name not in OURS]
        self.needed_columns = [p.name for p in named if p.name in self.columns and p.default is p.empty]

    def __call__(self, responses: list[Response]) -> Tensor:
        """A number for each response, or NaN where the function returns None."""
        arguments = self.arguments(responses)
        try:
            result = self.function(**arguments)
            answers = list(awaited(result) if inspect.isawaitable(result) else result)
            rewards = torch.as_tensor([0.0 if x is None else x for x in answers], dtype=torch.float32, device="cpu")
        except (Exception, SystemExit) as error:
            misread = isinstance(error, TypeError | AttributeError | IndexError)
            note = ". Note that prompts and completions are lists of plain strings" if misread else ""
            raise Refusal(f"the reward {self.name} gave no numbers: {located(error, self.name)}{note}") from error
        if rewards.shape != (len(responses),):
            shape = list(rewards.shape)
            raise Refusal(f"the reward {self.name} returned the shape {shape} for {len(responses)} completions")
        if not rewards.isfinite().all():
            raise Refusal(f"the reward {self.name} returned NaN or infinity: return None where it has no opinion")
        return rewards.detach().masked_fill(torch.tensor([x is None for x in answers]), torch.nan)

    def arguments(self, responses: list[Response]) -> dict[str, list[Any]]:
        """Each cell is a copy, so the function may change it. A column comes under its own name, and in lower case."""
        prompts, completions, tasks, cells = zip(*responses, strict=True)
        columns = {fold(name): name for name in cells[0]}
        names = [*columns, *columns.values(), *self.columns] if self.takes_any else self.columns
        lists = {
            name: [copy.deepcopy(row[columns[fold(name)]]) for row in cells] for name in names if fold(name) in columns
        }
        ours = zip(OURS, (map(plain_prompt, prompts), completions, tasks), strict=True)
        return lists | {name: list(values) for name, values in ours if self.takes_any or name in self.names}


def awaited(result: Awaitable[Any]) -> Any:
    async def finish() -> Any:
        try:
            return await result
        except SystemExit as error:  # which would end the loop, and leave us waiting
            raise RuntimeError(f"it exits with {error}") from error

    return asyncio.run_coroutine_threadsafe(finish(), event_loop()).result()


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client may be tied to it. It has its own thread, since a notebook runs a loop too."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
