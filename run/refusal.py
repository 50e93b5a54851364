"""Bad input, and the names of the flags that a message points to. It needs no torch."""


class Refusal(ValueError):
    """Bad input, not a bug: a command shows it as one line, without a traceback."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def opposite_flag(name: str) -> str:
    return flag(name.removeprefix("no_") if name.startswith("no_") else f"no_{name}")
