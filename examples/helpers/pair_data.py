"""Preference pairs, and the text that a model reads of them. It needs only data.py."""

import random
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

import data
from data import Text


class Pair(NamedTuple):
    """Three strings, or else the messages so far and the assistant's next one in two versions."""

    prompt: Text
    chosen: Text
    rejected: Text
    question: str = ""  # by which it is held out
    fault: str = ""  # why it must be skipped


def sides(pair: Pair) -> list[Text]:
    """The chosen and the rejected side, each as a whole."""
    if isinstance(pair.prompt, str):
        return [f"{pair.prompt}{pair.chosen}", f"{pair.prompt}{pair.rejected}"]
    return [pair.prompt + data.as_chat(response, "assistant") for response in (pair.chosen, pair.rejected)]


def render(side: Text, tokenizer: PreTrainedTokenizerBase) -> str:
    """All that a language model reads of a side: from its start token to its end token, so that it learns to stop."""
    if isinstance(side, list):
        return str(tokenizer.apply_chat_template(side, tokenize=False))
    start = str(tokenizer.decode(data.encode_control(None, tokenizer)))
    end = str(tokenizer.eos_token or "")
    return start + side.removeprefix(start) + ("" if side.rstrip().endswith(end) else end)


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Training and held-out pairs. From the same file, train.py holds out the same questions."""
    held = set(data.held_out_questions(pair.question for pair in pairs if pair.question))
    training = [pair for pair in pairs if pair.question not in held]
    held_out = [pair for pair in pairs if pair.question in held]
    return training, held_out


def in_epochs(pairs: list[Pair], epochs: int) -> list[Pair]:
    """All pairs, so many times over, each time in a new order."""
    return [pair for _ in range(epochs) for pair in random.sample(pairs, len(pairs))]
