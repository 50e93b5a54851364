"""Preference pairs: from the layouts in which they are published to the text and tokens that a model reads.

It needs only data.py. A pair is three plain strings, or three lists of chat messages.
"""

import hashlib
import os
import random
import string
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

import data

Chat = list[dict[str, str]]  # messages, each with a role and a content
Text = str | Chat


class Pair(NamedTuple):
    prompt: Text
    chosen: Text
    rejected: Text


def join(prompt: Text, response: Text) -> Text:
    """One side of a pair, as a whole."""
    if isinstance(prompt, str) and isinstance(response, str):
        return prompt + response
    return as_chat(prompt, "user") + as_chat(response, "assistant")


def plain_text(prompt: Text, response: Text) -> str:
    """What a reward model reads, in its training and ever after. A chat becomes a transcript."""
    whole = join(prompt, response)
    if isinstance(whole, str):
        return whole
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in whole)


def encode(whole: Text, tokenizer: PreTrainedTokenizerBase, *, finished: bool = True) -> data.Tokens:
    """What a language model reads. The text is tokenized whole, since a token may span prompt and response.

    A finished text has its end token, so that stopping can be learned. An unfinished one is waiting for a response.
    """
    if isinstance(whole, list):
        text = through_template(whole, tokenizer, finished=finished)  # which writes its own special tokens
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    end = str(tokenizer.eos_token or "")
    if finished and not whole.rstrip().endswith(end):
        whole += end
    start = data.encode_control(None, tokenizer)  # the start token, if this tokenizer has one
    return start + tokenizer.encode(without_start(whole, tokenizer), add_special_tokens=False, verbose=False)


def shared_length(chosen: Sequence[object], rejected: Sequence[object]) -> int:
    """For how many tokens, or messages, two sides begin alike."""
    length = 0
    while length < min(len(chosen), len(rejected)) and chosen[length] == rejected[length]:
        length += 1
    return length


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Training and held-out pairs. An eighth of the prompts, at most 200, are held out, with all of their pairs."""
    texts = [plain_text(pair.prompt, "").strip() for pair in pairs]
    prompts = sorted(set(texts), key=lambda text: hashlib.sha256(text.encode()).digest())
    if len(prompts) < 2:
        raise data.Refusal("--pairs needs at least 2 distinct prompts, to hold one out")
    held = set(prompts[: min(len(prompts) // 8 + 1, 200)])
    training = [pair for pair, text in zip(pairs, texts, strict=True) if text not in held]
    held_out = [pair for pair, text in zip(pairs, texts, strict=True) if text in held]
    return training, held_out


def in_epochs(pairs: list[Pair], epochs: int) -> list[Pair]:
    """All pairs, so many times over, each time in a new order."""
    return [pair for _ in range(epochs) for pair in random.sample(pairs, len(pairs))]


# The rest finds prompt and responses in what a file holds.


def read(source: str, prompt_columns: Sequence[str] = (), *, chat: bool = False) -> list[Pair]:
    """Every pair of a file or a hub data set. One that lacks its prompt or a side is given an empty prompt."""
    needed = dict.fromkeys(["chosen", "rejected"], "the responses must be in the columns 'chosen' and 'rejected'")
    needed |= dict.fromkeys(prompt_columns, "name yours with --prompt-column")
    pairs, has_prompts = [], False
    for row in data.read_rows(source, needed):
        cells = [row.get(name) for name in ("chosen", "rejected", *(prompt_columns or ["prompt"]))]
        cells = [str(cell) if type(cell) in (int, data.WrittenNumber) else cell for cell in cells]
        check_cells(cells, row.place)
        pairs.append(make_pair(cells[2:], cells[0], cells[1], chat=chat))
        has_prompts |= any(cells[2:])

    # Answers often begin alike by chance. Whole dialogues always do, but for a rare broken row.
    without_prompt = sum(not pair.prompt for pair in pairs)
    if not has_prompts and without_prompt > len(pairs) / 20:
        cause = f"{source} has no prompts, and in {without_prompt} of {len(pairs)} pairs the sides share no beginning"
        raise data.Refusal(f"{cause}: name the column of the questions with --prompt-column")
    return pairs


def make_pair(prompt_cells: Sequence[Text | None], chosen: Text | None, rejected: Text | None, *, chat: bool) -> Pair:
    """Several prompt cells are joined. Without any, the prompt is the beginning that the two sides share."""
    if chosen is None or rejected is None:
        return Pair("", "", "")
    parts = [cell for cell in prompt_cells if cell]
    texts = [part for part in parts if isinstance(part, str)]
    prompt: Text = "\n\n".join(texts)
    if len(texts) < len(parts):
        prompt = [message for part in parts for message in as_chat(part, "user")]

    if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
        if not prompt:
            shared = os.path.commonprefix([chosen, rejected])
            prompt = shared.rstrip(string.ascii_letters).rstrip()  # without half a word
            chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
        if not chat:
            return Pair(prompt, chosen, rejected)

    chosen, rejected = whole_chat(prompt, chosen), whole_chat(prompt, rejected)
    length = shared_length(chosen[:-1], rejected[:-1])
    return Pair(chosen[:length], chosen[length:], rejected[length:])


def whole_chat(prompt: Text, side: Text) -> Chat:
    """One side from its first message on. Some data sets have the prompt both in its own column and in each side."""
    opening = as_chat(prompt, "user")
    messages = as_chat(side or [{"role": "assistant", "content": ""}], "assistant")
    if isinstance(prompt, str):
        holds_the_prompt = messages[0]["role"] != "assistant"
    else:
        holds_the_prompt = messages[: len(opening)] == opening
    return messages if holds_the_prompt else opening + messages


def as_chat(text: Text, role: str) -> Chat:
    if isinstance(text, str):
        return [{"role": role, "content": text}] if text else []
    return [{"role": message["role"], "content": message["content"]} for message in text]


def through_template(chat: Chat, tokenizer: PreTrainedTokenizerBase, *, finished: bool) -> str:
    if not tokenizer.chat_template:
        raise data.Refusal(f"the pairs are chats, but {tokenizer.name_or_path} has no chat template: use a chat model")
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=not finished))
    except Exception as error:  # a template is a program, and can raise anything
        raise data.Refusal(f"the chat template refuses the pair that opens with {chat[0]!r:.80}: {error}") from error


def without_start(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """A text that was made with a chat template may already open with the start token that the tokenizer adds."""
    return text.removeprefix(str(tokenizer.decode(data.encode_control(None, tokenizer))))


def check_cells(cells: Sequence[object], place: str) -> None:
    def is_message(x: object) -> bool:
        return isinstance(x, dict) and all(isinstance(x.get(key), str) for key in ("role", "content"))

    for cell in filter(lambda cell: cell is not None, cells):
        if isinstance(cell, list) and all(map(is_message, cell)):
            cell = plain_text(cell, "")
        if not isinstance(cell, str):
            raise data.Refusal(f"{place}: {cell!r:.60} is not a string, nor a list of messages with role and content")
        if cell.encode(errors="replace").decode() != cell:  # JSON can hold half a character, which no tokenizer reads
            raise data.Refusal(f"{place}: {cell!r:.60} is not valid UTF-8")
