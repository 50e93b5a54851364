"""The settings that follow from others, worked out once."""

import math
from typing import Any

from run.reward_names import names_of
from run.settings import DEFAULTS, Settings


class Settled(Settings):
    """Settings after `settle`. Only `kl_coef` and `reward_scale` may still follow the reward, as training goes."""

    tasks: tuple[str, ...]
    no_control: bool
    prompt_tokens: int
    chat: bool
    response_tokens: int
    stop_at_eos: bool
    must_end: bool
    score_every: int
    lam: float
    batch_size: int
    lr: float
    decay_share: float
    recall_weight: float
    device: str
    precision: str


def settle(s: Settings, *, outputs: int, chat_model: bool) -> Settled:
    """A setting that was given, or came from a preset, stays as it is.

    A scorer with several `outputs` is a classifier, as in the sentiment experiment. With one, the task is your own.
    """
    values = vars(s).copy()

    def default(name: str, value: Any) -> Any:
        if values[name] is None:
            values[name] = value
        return values[name]

    def either(*, experiment: Any, own: Any) -> Any:
        return own if outputs == 1 else experiment

    tasks = default(
        "tasks",
        either(experiment=("negative", "neutral", "positive"), own=("+".join(names_of(s.reward)) or "positive",)),
    )
    no_control = default("no_control", either(experiment=False, own=len(tasks) == 1))
    default("prompt_tokens", either(experiment=5, own=5 if s.data in (None, DEFAULTS["data"][0]) else 0))
    chat = default("chat", either(experiment=False, own=chat_model and no_control))
    stop_at_eos = default("stop_at_eos", either(experiment=False, own=True))
    default("must_end", chat and stop_at_eos)
    default("response_tokens", either(experiment=20, own=64 if chat else 20))

    every = default("score_every", either(experiment=0 if s.algo == "grpo" else 2, own=0))
    lam = {1: 0.3, 2: 0.5}.get(every, 0.8)  # the rarer the score, the further back it must reach
    default("lam", either(experiment=lam, own=lam if every else 0.95))
    default("recall_weight", 0.0 if every else 0.2)  # shaping teaches the controls without its help
    default("kl_coef", 0.2 if outputs == 2 else None)  # for the size of the sentiment rewards

    group = s.group_size if s.algo == "grpo" else 1
    batch_size = default("batch_size", either(experiment=64, own=group * math.ceil(32 / group)))
    lr_at_rank_1 = either(experiment=4e-3, own=2e-3 if s.algo == "grpo" else 3e-3)  # GRPO sees few prompts per step
    default("lr", lr_at_rank_1 / s.lora_rank**0.5 if s.lora_rank else 1e-4)
    default("decay_share", either(experiment=0.7, own=0.5))
    if batch_size <= len(tasks) and group == 1:  # no task has two responses in a batch, so no spread is ever seen
        default("reward_scale", 10 * (values["kl_coef"] or 0.02))
    return Settled(**values)
