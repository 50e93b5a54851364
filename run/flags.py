"""The command line of train.py, made from the settings."""

import argparse
import dataclasses
import math
import sys
import typing
from pathlib import Path
from typing import Any, NoReturn

from run.errors import Refusal
from run.folder import read_config
from run.implied import Implied, Weights, marked
from run.settings import OLD_BEHAVIOUR, PRESETS, Settings, flag, plain
from run.sources import absolute

DESCRIPTION = "Teach a language model to continue a review as [negative], [neutral] or [positive], by PPO."
# A resumed run may be given these anew. Data and models may have moved: their hashes are compared instead.
MOVABLE = ("data", "device", "precision")


def parse(argv: list[str] | None = None) -> Settings:
    """Settings from flags, over a preset or the saved settings of a resumed run, over the defaults."""
    given = parse_flags(Settings, argv, description=DESCRIPTION)
    if "resume" in given:
        return Settings(**saved_settings(Settings, given))
    s = Settings(**given)
    idle = dict(group_size=s.algo != "grpo", kl_horizon=not s.kl_target, positive_label=bool(s.reward))
    idle |= dict.fromkeys(["lam", "value_clip", "value_weight"], s.algo != "ppo")
    idle |= dict.fromkeys(["gamma", "score_every"], s.algo == "grpo")
    for name in filter(idle.get, given):
        print(f"Note: {flag(name)} has no effect with these settings.", file=sys.stderr)
    if s.algo == "grpo" and not s.reward and s.score_every is None:
        print("Note: GRPO gets no early credit, so compare it with runs at --score-every 0.", file=sys.stderr)
    return s


def saved_settings(settings: type, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of the run to resume. A flag may repeat one of them, but not change it."""
    config: dict[str, Any] = OLD_BEHAVIOUR | read_config(Path(given["resume"]))
    saved = {}
    for field in dataclasses.fields(settings):
        value = config.get(field.name, field.default)
        is_inf = value == "inf" and isinstance(field.default, float)
        saved[field.name] = math.inf if is_inf else plain(field.name, value)
    saved |= {"resume": given["resume"], "out": absolute(given["resume"])}
    saved |= {name: x for name, x in given.items() if name in MOVABLE or name in config.get("weights_sha256", ())}
    for name, value in given.items():
        if saved[name] not in (plain(name, value), absolute(value) if isinstance(value, str) else value):
            raise Refusal(f"can't resume with {flag(name)} {value}: the run has {saved[name]}")
    return saved


def over_saved_settings(s: Settings) -> Settings:
    """For `Settings(resume=RUN)` from Python: whatever is left at its default comes from the run."""
    defaults = {field.name: field.default for field in dataclasses.fields(s)} | PRESETS.get(s.preset or "", {})
    changed = {name: x for name, x in vars(s).items() if x != defaults[name]}
    given = {name: x for name, x in changed.items() if not isinstance(marked(x), Implied | Weights)}
    given.pop("out", None)  # where the run began. It goes on in `resume`, to which it may have moved
    function = {"reward": given.pop("reward")} if callable(s.reward) else {}  # no file can hold it
    return Settings(**saved_settings(Settings, given) | function)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(message)


def parse_flags(settings: type, argv: list[str] | None, *, description: str | None) -> dict[str, Any]:
    """The settings that were given as flags. Names, types and help come from the dataclass."""
    parser = Parser(
        description=description,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for field in dataclasses.fields(settings):
        kind = typing.get_type_hints(settings)[field.name]
        kind = typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind  # X | None
        options: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": converter(kind)}
        if "choices" in field.metadata:
            options["choices"] = field.metadata["choices"]
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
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
