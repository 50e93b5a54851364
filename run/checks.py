"""Before a run trains: will plain transformers, given the export and plain text, do what training did?"""

from typing import Any

import torch
from torch import Tensor

import data
from run.errors import Refusal
from run.settings import Settings

PROBE = "This film was"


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
