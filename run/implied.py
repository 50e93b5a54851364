"""How a setting that was worked out is told from one that was given, though both are plain values.

`dataclasses.replace` hands every value back to the constructor, which must work the first kind out anew and leave the
second alone. So a worked-out value starts as a subclass of float or tuple, its mark. The settings hold a plain copy,
which torch.load and YAML accept, and that very object leads back to its mark. An equal value that a user wrote doesn't.
"""

from typing import Any

from reward import TASKS


class Implied(float):
    """A number that follows from other settings."""


class Weights(tuple[float, ...]):
    """A weight for each task, which follows the task's name wherever --tasks puts it."""

    by_name: dict[str, float] = {}


COPIES: dict[str, Any] = {}  # one for each distinct mark. They are kept for ever, so their ids are never reused
MARKS: dict[int, Implied | Weights] = {}  # by the id of the copy


def weights(tasks: tuple[str, ...] = TASKS, /, **by_name: float) -> Weights:
    in_order = Weights(by_name.get(task.lower(), 1.0) for task in tasks)
    in_order.by_name = by_name
    return in_order


def unmarked(value: Any) -> Any:
    """The plain copy of a mark. Any other value stays as it is."""
    if not isinstance(value, Implied | Weights):
        return value
    new_copy = float(value) if isinstance(value, Implied) else tuple(value)
    copy = COPIES.setdefault(repr((value, vars(value))), new_copy)
    MARKS[id(copy)] = value
    return copy


def marked(value: Any) -> Any:
    """The mark that a value is the copy of. Any other value stays as it is."""
    return MARKS.get(id(value), value)
