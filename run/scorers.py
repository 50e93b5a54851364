"""Let a plain Python function stand where a `reward.Scorer` is expected."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

import reward


def ask(
    scorer: Callable[..., Any], prompts: list[str], completions: list[str], tasks: list[str]
) -> tuple[Tensor, Tensor]:
    """Rewards and hits from a `Scorer`, or from a function that returns just a number for each completion."""
    texts = {"prompts": prompts, "completions": completions, "tasks": tasks}
    answer = scorer(**texts) if takes_keywords(scorer, texts) else scorer(prompts, completions, tasks)
    if isinstance(answer, tuple) and len(answer) == 2 and all(isinstance(x, Tensor) and x.dim() for x in answer):
        return answer
    return reward.checked(lambda **_: answer, name_of(scorer))(prompts, completions, tasks)


def takes_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> bool:
    signature = inspect.signature(function)
    try:
        signature.bind(**keywords)
    except TypeError:
        return False
    return not any(parameter.kind == parameter.VAR_POSITIONAL for parameter in signature.parameters.values())


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
