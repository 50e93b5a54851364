"""From settings to a trainer: load the pieces, and settle every setting that was left open."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

import data
import model
import reward
from run import checks
from run.config import saved_settings
from run.errors import Refusal
from run.parallel import choose_hardware
from run.scorers import name_of
from run.settings import DEFAULTS, Settings, resolve_early_credit
from run.sources import Sources, T, absolute


def load(s: Settings, make_trainer: Callable[..., T]) -> tuple[T, dict[str, Any]]:
    """The trainer, and the content of its config.json."""
    s = over_saved_settings(s) if s.resume else s
    device, precision = choose_hardware(s.device, s.precision)
    s = dataclasses.replace(s, device=str(device), precision=precision, reference=s.reference and absolute(s.reference))
    sources = Sources(DEFAULTS)
    scorer = load_scorer(s, sources)
    lm, tokenizer = sources.load("model", s.model, model.load_lm)
    prompts = load_prompts(s, sources, tokenizer)
    s = resolve_early_credit(dataclasses.replace(s, **sources.names), classifier=not s.reward)

    config = vars(s) | {"replacements": sources.replacements}
    config["prompts_sha256"] = hashlib.sha256(repr(prompts).encode()).hexdigest()
    if callable(s.reward):
        config["reward"] = f"<{name_of(s.reward)}>"
    weights = config["weights_sha256"] = {"model": fingerprint(lm)}
    if isinstance(scorer, reward.Classifier):
        weights["reward_model"] = fingerprint(scorer.model)

    if s.resume:  # it goes on as it began
        trainer: Any = make_trainer(s, lm, tokenizer, scorer, prompts)
    else:
        checks.check_tokens(s, lm, tokenizer, prompts)
        expected = checks.plain_logprobs(lm, tokenizer)
        trainer = make_trainer(s, lm, tokenizer, scorer, prompts)
        checks.check_probabilities(trainer, expected)
    if s.reference:  # without its output layer, whose centring rounds differently from machine to machine
        weights["reference"] = fingerprint(trainer.reference.lm.base_model)
    return trainer, config


def fingerprint(network: torch.nn.Module) -> str:
    """A hash of the weights, the same on any device and at either precision, whatever their names and order."""
    rounded = (p.detach().to("cpu", torch.bfloat16).flatten().view(torch.uint8) for p in network.parameters())
    digests = sorted(hashlib.sha256(weight.numpy().data).digest() for weight in rounded)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def over_saved_settings(s: Settings) -> Settings:
    """For `Settings(resume=RUN)` from Python: whatever is left at its default comes from the run."""
    saved = saved_settings(Settings, {"resume": s.resume})
    defaults = vars(Settings(reward=s.reward, tasks=s.tasks)) | {"reward": None, "tasks": Settings.tasks}
    chosen = {name: value for name, value in vars(s).items() if value != defaults[name]}
    return Settings(**saved | chosen)


def load_scorer(s: Settings, sources: Sources) -> Callable[..., Any]:
    def load_classifier(name: str) -> reward.Scorer:
        dtype = torch.bfloat16 if s.precision == "bf16" else torch.float32
        return reward.Classifier(name, s.tasks, positive_label=s.positive_label, device=str(s.device), dtype=dtype)

    if callable(s.reward):
        return s.reward
    if s.reward and s.reward.startswith("<"):
        raise Refusal(f"this run's reward {s.reward} was given in Python: resume it with Settings(resume=, reward=)")
    if s.reward:
        return reward.load_function(s.reward)
    return sources.load("reward_model", s.reward_model, load_classifier)


def load_prompts(s: Settings, sources: Sources, tokenizer: Any) -> list[data.Tokens]:
    def read(name: str) -> list[data.Tokens]:
        # The built-in openings are short, so a length meant for whole reviews would drop them all.
        min_chars = sources.names["min_chars"] = 0 if "data" in sources.replacements else s.min_chars
        texts = (text for text in data.read_texts(name, s.text_column) if len(text) > min_chars)
        return list(data.make_prompts(itertools.islice(texts, s.max_prompts), tokenizer, tokens=s.prompt_tokens))

    return sources.load("data", s.data, read)
