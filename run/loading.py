"""From settings to a trainer: load the pieces, and settle every setting that was left open."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import data
import model
import reward
from run.errors import Refusal
from run.flags import over_saved_settings
from run.parallel import choose_hardware
from run.settings import DEFAULTS, Settings, settled
from run.sources import Sources, T, absolute

PROBE = "This film was"


def load(s: Settings, make_trainer: Callable[..., T]) -> tuple[T, dict[str, Any]]:
    """The trainer, and the content of its config.json."""
    s = over_saved_settings(s) if s.resume else s
    device, precision = choose_hardware(s.device, s.precision)
    s = dataclasses.replace(s, device=str(device), precision=precision, reference=s.reference and absolute(s.reference))
    sources = Sources(DEFAULTS)
    scorer = load_scorer(s, sources)
    lm, tokenizer = sources.load("model", s.model, model.load_lm)
    prompts = load_prompts(s, sources, tokenizer)
    s = settled(dataclasses.replace(s, **sources.names), classifier=not s.reward)

    weights = {"model": fingerprint(lm)}
    if isinstance(scorer, reward.Classifier):
        weights["reward_model"] = fingerprint(scorer.model)
    if s.resume:  # it goes on as it began
        trainer = make_trainer(s, lm, tokenizer, scorer, prompts)
    else:  # will plain transformers, given the export and plain text, do what training did?
        check_tokens(s, lm, tokenizer, prompts)
        expected = plain_logprobs(lm, tokenizer)
        trainer = make_trainer(s, lm, tokenizer, scorer, prompts)
        check_probabilities(trainer, expected)
    if s.reference:  # without its output layer, whose centring rounds differently from machine to machine
        weights["reference"] = fingerprint(cast(Any, trainer).reference.lm.base_model)

    config = vars(s) | {"replacements": sources.replacements, "weights_sha256": weights}
    config["prompts_sha256"] = hashlib.sha256(repr(prompts).encode()).hexdigest()
    if callable(s.reward):
        config["reward"] = f"<{getattr(s.reward, '__name__', type(s.reward).__name__)}>"
    return trainer, config


def fingerprint(network: torch.nn.Module) -> str:
    """A hash of the weights, the same on any device and at either precision, whatever their names and order."""
    rounded = (p.detach().to("cpu", torch.bfloat16).flatten().view(torch.uint8) for p in network.parameters())
    digests = sorted(hashlib.sha256(weight.numpy().data).digest() for weight in rounded)
    return hashlib.sha256(b"".join(digests)).hexdigest()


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


def load_reference(trainer: Any, lm: Any) -> Any:
    """The model of --reference. It scores the policy's token ids, so they must mean the same to it."""
    other, its_tokenizer = Sources({}).load("reference", trainer.s.reference, model.load_lm)
    ours, theirs = (len(x.get_output_embeddings().weight) for x in (lm, other))
    if its_tokenizer.get_vocab() != trainer.tokenizer.get_vocab() or theirs < ours:
        raise Refusal(f"--reference {trainer.s.reference} has another vocabulary than --model")
    model.check_length(other, query=trainer.longest_query, response=trainer.s.response_tokens)
    return other


def load_padding_tokenizer(name: str, classifier: PreTrainedModel) -> PreTrainedTokenizerBase:
    """For an example's --encoder, which trains on padded batches. A decoder finds a text's end by the pad token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    config = classifier.config.get_text_config()
    if tokenizer.pad_token_id not in range(config.vocab_size):
        raise Refusal(f"--encoder {name} has no pad token: choose an encoder such as BERT")
    config.pad_token_id = classifier.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def check_tokens(s: Settings, lm: Any, tokenizer: Any, prompts: list[data.Tokens]) -> None:
    """Training joins a control's tokens to a prompt's. A user of the export tokenizes the two as one text."""
    prompt = next(data.make_prompts([PROBE], tokenizer, tokens=100))
    queries = []
    for task in [None] if s.no_control else s.tasks:
        text = f"[{task}] {PROBE}" if task else f" {PROBE}"
        queries.append(data.encode_control(task, tokenizer) + prompt)
        if tokenizer.encode(text) != queries[-1]:
            whole, joined = map(tokenizer.convert_ids_to_tokens, (tokenizer.encode(text), queries[-1]))
            raise Refusal(f"the tokenizer of --model reads {text!r} as {whole}, but training would see {joined}")
    if len(set(map(tuple, queries))) < len(queries):
        raise Refusal("the tokenizer of --model gives two tasks the same control: choose other names in --tasks")
    largest = max(map(max, queries + prompts))
    if largest >= len(lm.get_input_embeddings().weight):
        raise Refusal(f"--model has no embedding for its tokenizer's {tokenizer.convert_ids_to_tokens(largest)!r}")


@torch.no_grad()
def plain_logprobs(lm: Any, tokenizer: Any) -> Tensor:
    """The log-probability of each token of the probe but the first, (1, tokens), with none of our code in the way."""
    tokens = torch.tensor([tokenizer.encode(f" {PROBE}")])
    logits = lm(input_ids=tokens[:, :-1]).logits
    return logits.log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]


@torch.no_grad()
def check_probabilities(trainer: Any, expected: Tensor) -> None:
    """The policy pads on the left, sets positions and centres the output layer. None of that may show."""
    tokens = torch.tensor([[-1, -1, *trainer.tokenizer.encode(f" {PROBE}")]], device=trainer.device)
    logprobs, _ = trainer.policy(tokens[:, :3], tokens[:, 3:])
    bf16 = trainer.s.precision == "bf16"
    if not (logprobs.cpu() - expected).abs().mean() < (0.3 if bf16 else 0.01):
        advice = "try --precision fp32" if bf16 else "this kind of model isn't supported"
        raise Refusal(f"--model gives other probabilities in a padded batch than in plain transformers: {advice}")
