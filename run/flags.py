"""The command line of train.py, made from the settings."""

import argparse
import dataclasses
import sys
import typing
from typing import Any, NoReturn

from run.config import saved_settings
from run.errors import Refusal
from run.settings import Settings, flag
from run.sources import absolute

DESCRIPTION = "Teach a language model to continue a review as [negative], [neutral] or [positive], by PPO."


def parse(argv: list[str] | None = None) -> Settings:
    """Settings from flags, over a preset or the saved settings of a resumed run, over the defaults."""
    given = parse_flags(Settings, argv, description=DESCRIPTION)
    if "resume" in given:
        return Settings(**saved_settings(Settings, given))
    s = Settings(**given)
    for name in given:
        if name in without_effect(s):
            print(f"Note: {flag(name)} has no effect with these settings.", file=sys.stderr)
    return s


def without_effect(s: Settings) -> list[str]:
    names = ["gamma", "score_every"] if s.algo == "grpo" else ["group_size"]
    if s.algo != "ppo":
        names += ["lam", "value_clip", "value_weight"]
    if not s.kl_target:
        names += ["kl_horizon"]
    if s.reward:
        names += ["positive_label"]
    return names


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(message)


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
