"""Every setting, with its default, its help and its limits; the presets; and the settings that follow from others."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from run.errors import Refusal
from run.implied import Implied, Weights, marked, unmarked, weights

# Each default, and its fallback for when it can't be downloaded. A name that the user gave has no fallback.
DEFAULTS = {
    "model": ("lvwerra/gpt2-imdb", "openai-community/gpt2"),
    "reward_model": ("lvwerra/distilbert-imdb", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "data": ("stanfordnlp/imdb", "prompts.txt"),
}
PRESETS: dict[str, dict[str, Any]] = {
    # Textbook PPO on one task, at the sizes of examples/minimal.py.
    "plain": dict(
        tasks=("positive",),
        no_control=True,
        response_tokens=16,
        score_every=0,
        raw_rewards=True,
        kl_coef=0.1,
        kl_weights=None,
        lam=0.95,
        steps=12,
        batch_size=32,
        minibatch_size=16,
        ppo_epochs=1,
        lr=1e-4,
        head_lr=3e-3,
        warmup_steps=0,
        decay_share=0.0,
        recall_weight=0.0,
    ),
    # The settings of TRL's gpt2-sentiment-control notebook.
    "notebook": dict(
        min_chars=500,
        max_prompts=20480,
        score_every=0,
        raw_rewards=True,
        kl_coef=0.2,
        kl_weights=None,
        kl_target=6.0,
        lam=0.95,
        steps=160,
        batch_size=256,
        minibatch_size=32,
        ppo_epochs=4,
        lr=1.41e-5,
        head_lr=3e-3,
        warmup_steps=0,
        decay_share=0.0,
        value_clip=0.2,
        recall_weight=0.0,
    ),
    # A long run that favours the neutral task.
    "neutral": dict(
        kl_coef=0.17,
        kl_weights=unmarked(weights(neutral=0.25)),
        task_weights=unmarked(weights(negative=0.5, neutral=2.0, positive=0.5)),
        lam=0.8,
        steps=100,
        batch_size=64,
        minibatch_size=32,
        ppo_epochs=1,
        lr=1e-4,
        head_lr=3e-3,
        warmup_steps=3,
        decay_share=0.3,
        recall_weight=1.0,
    ),
}
# The defaults of the first release. They fill the gaps in an old config.json, so that a run resumes as it began.
FIRST_RECIPE: dict[str, Any] = dict(
    kl_coef=0.17,
    kl_weights=None,
    lam=0.8,
    steps=64,
    batch_size=64,
    minibatch_size=32,
    ppo_epochs=1,
    lr=1e-4,
    head_lr=3e-3,
    warmup_steps=3,
    decay_share=0.5,
    recall_weight=1.0,
)
OLD_BEHAVIOUR = FIRST_RECIPE | dict(raw_rewards=True)
# A released name, for presets of your own: what turns the old behaviour into textbook PPO.
TEXTBOOK = OLD_BEHAVIOUR | dict(recall_weight=0.0, score_every=0, lam=0.95, warmup_steps=0, decay_share=0.0)


def setting(default: Any, text: str, **rules: Any) -> Any:
    """A field with its help and its rules: `choices`, or the bounds `least`, `above` and `most`."""
    return field(default=unmarked(default), metadata={"help": text, **rules})


def with_presets(settings: type[Any]) -> Any:
    """Only the constructor knows which settings were given, so it is there that a preset fills in the rest."""
    initialize = settings.__init__

    @functools.wraps(initialize)
    def fill_in(self: Any, *args: Any, **keywords: Any) -> None:
        arguments = inspect.signature(initialize).bind(self, *args, **keywords).arguments
        given = {name: plain(name, value) for name, value in arguments.items() if name != "self"}
        initialize(self, **PRESETS.get(given.get("preset", ""), {}) | given)

    settings.__init__ = fill_in
    return settings


def plain(name: str, value: Any) -> Any:
    """A value as a flag would give it: lists become tuples, and paths text."""
    if name == "tasks" and isinstance(value, str):
        return tuple(task.strip() for task in value.split(","))
    if name == "kl_target" and value == 0:
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return tuple(value) if isinstance(value, list) else value


@with_presets
@dataclass(frozen=True)
class Settings:
    """Every setting is a flag: `batch_size` is `--batch-size`. A preset fills in those that are not given."""

    # The pieces
    model: str | None = setting(None, f"causal language model, by hub name or folder (default: {DEFAULTS['model'][0]})")
    reward_model: str | None = setting(None, f"sequence classifier (default: {DEFAULTS['reward_model'][0]})")
    positive_label: str | None = setting(None, "which of a classifier's two labels counts as positive")
    reward: str | Callable[..., Any] | None = setting(None, "FILE.py:FUNCTION, to use in place of a classifier")
    data: str | None = setting(None, f"file of texts, or hub data set (default: {DEFAULTS['data'][0]})")
    text_column: str = setting("text", "the column that holds the texts")
    min_chars: int = setting(0, "use only texts with more characters than this", least=0)
    max_prompts: int | None = setting(None, "use only this many texts, from the start of the data", least=2)
    # An episode
    tasks: tuple[str, ...] = setting(("negative", "neutral", "positive"), "the tasks, separated by commas")
    no_control: bool = setting(False, "put no [task] before the prompt; needs a single task")
    prompt_tokens: int = setting(5, "tokens taken from the start of each text", least=1)
    response_tokens: int = setting(20, "tokens sampled for each response", least=1)
    stop_at_eos: bool = setting(False, "end a response at any of the model's end tokens")
    # Rewards and advantages
    score_every: int | None = setting(
        None, "reward shaping: score every N tokens; 0: off (default: 2 for PPO with a classifier)", least=0
    )
    kl_coef: float = setting(0.25, "KL coefficient: the penalty for each nat of KL from the reference", least=0)
    kl_weights: tuple[float, ...] | None = setting(None, "a factor on --kl-coef for each task, with commas", least=0)
    kl_target: float | None = setting(None, "adapt --kl-coef to reach this KL per response; 0: off", least=0)
    kl_horizon: int = setting(10000, "episodes over which --kl-coef adapts", least=1)
    algo: str = setting("ppo", "how advantages are estimated", choices=("ppo", "reinforce", "grpo"))
    group_size: int = setting(8, "responses per query in GRPO", least=2)
    gamma: float = setting(1.0, "discount factor per token", least=0, most=1)
    lam: float = setting(Implied(0.5), "GAE's lambda; unless you give it, it depends on --score-every", least=0, most=1)
    task_weights: tuple[float, ...] | None = setting(None, "a factor on each task's policy loss, with commas", least=0)
    # The update
    steps: int = setting(24, "how many batches to sample and learn from; 0 only measures the model", least=0)
    batch_size: int = setting(64, "episodes per step, in total over all processes", least=1)
    minibatch_size: int = setting(16, "episodes per gradient step; lower it to save memory", least=1)
    ppo_epochs: int = setting(1, "passes over each batch", least=1)
    lr: float = setting(1e-4, "learning rate of the language model", least=0, most=1)
    head_lr: float = setting(3e-3, "learning rate of the value and recall heads", least=0, most=1)
    warmup_steps: int = setting(3, "steps over which the learning rates rise", least=0)
    decay_share: float = setting(
        0.5, "final share of the steps, over which the learning rates fall to 0", least=0, most=1
    )
    clip: float = setting(0.2, "clip range of the probability ratio; inf turns it off", above=0, most=math.inf)
    value_clip: float = setting(math.inf, "clip range of the values; inf turns it off", above=0, most=math.inf)
    value_weight: float = setting(0.1, "weight of the value loss", least=0)
    recall_weight: float = setting(
        Implied(0), "weight of the auxiliary recall loss; unless you give it, 0.2 when --score-every is 0", least=0
    )
    max_grad_norm: float = setting(1.0, "clip the gradient to this norm; inf turns it off", above=0, most=math.inf)
    max_ratio: float = setting(
        1000.0, "skip an update in which a probability ratio exceeds this; inf turns it off", above=1, most=math.inf
    )
    # The run
    preset: str | None = setting(None, "a bundle of settings, which other flags override", choices=tuple(PRESETS))
    seed: int = setting(0, "seed of every random draw", least=0, most=2**63 - 1)
    eval_prompts: int = setting(200, "how many prompts to hold out, up to a fifth of the distinct ones", least=1)
    device: str | None = setting(None, "torch device (default: cuda, else mps, else cpu)")
    precision: str | None = setting(None, "default: bf16 where the hardware has it", choices=("bf16", "fp32"))
    out: str | None = setting(None, "the run's folder (default: a new one under runs/)")
    save_every: int = setting(20, "steps between checkpoints; 0 saves only when the run stops or ends", least=0)
    resume: str | None = setting(None, "continue the run in this folder")
    # New settings go last, so that positional arguments keep their meaning
    raw_rewards: bool = setting(False, "with --score-every 0, don't subtract each task's mean reward")
    task_tokens: tuple[int, ...] | None = setting(
        None, "the most tokens in a response, for each task, with commas", least=1
    )
    reference: str | None = setting(None, "the frozen model that KL is measured from (default: --model)")

    def __post_init__(self) -> None:
        worked_out = following(self, classifier=not self.reward)
        del worked_out["score_every"]  # it stays open for the trainer, which may be handed another scorer
        self.__setstate__(vars(self) | worked_out)
        for f in fields(self):
            check_setting(f.name, getattr(self, f.name), f.metadata)
        tasks = len(self.tasks)
        if not tasks or len(set(self.tasks)) != tasks:
            raise Refusal("--tasks needs distinct names")
        if self.no_control and tasks > 1:
            raise Refusal("--no-control needs a single task, as in --tasks positive")
        for name in ("task_weights", "kl_weights", "task_tokens"):
            if len(getattr(self, name) or self.tasks) != tasks:
                raise Refusal(f"{flag(name)} needs one number for each task: {tasks}")
        if max(self.task_tokens or [0]) > self.response_tokens:
            raise Refusal(f"--task-tokens can't pass --response-tokens, which is {self.response_tokens}")
        if self.reward and self.reward_model:
            raise Refusal("give --reward or --reward-model, not both")
        if self.algo == "grpo" and self.batch_size % self.group_size:
            raise Refusal("--batch-size must be a multiple of --group-size")
        if self.kl_target and not self.kl_coef:
            raise Refusal("--kl-target needs a --kl-coef above 0 to adapt; --kl-target 0 turns it off")
        if self.kl_target and self.batch_size >= 5 * self.kl_horizon:
            raise Refusal("--kl-horizon must exceed a fifth of --batch-size")

    # A copy or a pickle remembers which settings were worked out.

    def __getstate__(self) -> dict[str, Any]:
        return {name: marked(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: unmarked(value) for name, value in state.items()})


def following(s: Settings, *, classifier: bool) -> dict[str, Any]:
    """Every setting that follows from others, unless it was given. `classifier` says what kind of scorer there is."""
    if s.score_every is not None:
        every = s.score_every
    elif not classifier or s.algo == "grpo":  # only a classifier can score half a response, and GRPO has no use for it
        every = 0
    else:
        every = 4 if s.preset == "neutral" else 2
    values: dict[str, Any] = {"score_every": every}
    if isinstance(marked(s.lam), Implied):  # the rarer the score, the further back it must reach
        values["lam"] = Implied({1: 0.3, 2: 0.5}.get(every, 0.8))
    if isinstance(marked(s.recall_weight), Implied):  # early credit teaches the controls without its help
        values["recall_weight"] = Implied(0 if every else 0.2)
    for name in ("kl_weights", "task_weights"):
        mark = marked(getattr(s, name))
        if isinstance(mark, Weights) and mark.by_name:
            values[name] = weights(s.tasks, **mark.by_name)
    return values


def settled(s: Settings, *, classifier: bool) -> Settings:
    """The settings that a trainer works with, now that its scorer is known."""
    return replace(s, **following(s, classifier=classifier))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_setting(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    for x in value if isinstance(value, tuple) else [] if value is None else [value]:
        if x == "" or x not in rules.get("choices", [x]):
            raise Refusal(f"{flag(name)} can't be {x!r}")
        if not isinstance(x, str) and not callable(x):
            least, above, most = rules.get("least", -math.inf), rules.get("above", -math.inf), rules.get("most", 1e30)
            if not (least <= x <= most and x > above):
                words = {"least": "at least", "above": "above", "most": "at most"}
                bounds = [f"{word} {rules[key]}" for key, word in words.items() if rules.get(key, math.inf) < math.inf]
                raise Refusal(f"{flag(name)} must be a number {' and '.join(bounds)}, not {x}")
