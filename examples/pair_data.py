"""Preference pairs: from the forms in which they are published to the text that a model reads. It needs only data.py.

A file holds plain strings or lists of messages, with the prompt in a column of its own or at the start of both sides.
Each row becomes one `Pair`. A row that can't teach anything gets a `fault`, and a file that is unclear is refused.
"""

import os
import random
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

import data
from data import Chat, Text

INCOMPLETE = "without a prompt or a response"
EARLY_PARTING = "whose sides differ in more than the assistant's last turn"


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
        return data.through_template(side, tokenizer, finished=True)
    start = str(tokenizer.decode(data.encode_control(None, tokenizer)))
    end = str(tokenizer.eos_token or "")
    return start + side.removeprefix(start) + ("" if side.rstrip().endswith(end) else end)


def unseen_part(side: Text, render: Callable[[Text], str]) -> str | None:
    """A part of a message that the model would never see, because the text is the same without it."""
    if isinstance(side, str):
        return None
    text = render(side)
    for turn, message in enumerate(side):
        for key, part in message.items():
            blanked = [*side[:turn], message | {key: ""}, *side[turn + 1 :]]
            if key != "role" and part and render(blanked) == text:
                return f"the {message['role']}'s {key}"
    return None


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Training and held-out pairs. From the same file, train.py holds out the same questions."""
    held = set(data.held_out_questions(pair.question for pair in pairs if pair.question))
    training = [pair for pair in pairs if pair.question not in held]
    held_out = [pair for pair in pairs if pair.question in held]
    return training, held_out


def in_epochs(pairs: list[Pair], epochs: int) -> list[Pair]:
    """All pairs, so many times over, each time in a new order."""
    return [pair for _ in range(epochs) for pair in random.sample(pairs, len(pairs))]


# The rest finds the prompt and the responses in what a file holds.


def read(source: str, prompt_columns: Sequence[str] = (), *, chat: bool = False) -> list[Pair]:
    """A pair for each row of a file or a hub data set. With `chat`, plain strings become messages."""
    columns = [column for column in prompt_columns if column]
    needed = dict.fromkeys(["chosen", "rejected"], "the responses must be in the columns 'chosen' and 'rejected'")
    needed |= dict.fromkeys(columns, "name yours with --prompt-column")
    rows = list(data.read_rows(source, needed))
    found = list(dict.fromkeys(column for row in rows for column in row.cells))
    if not prompt_columns and "prompt" in found:
        columns = ["prompt"]
    unread = [column for column in found if column not in map(data.fold, [*needed, *columns, "system"])]
    pairs = [make_pair(row, columns, chat=chat) for row in rows]

    # Answers often begin alike by chance, so a shared beginning is the prompt only where nothing else can be.
    whole_dialogues = all(isinstance(pair.prompt, list) or pair.fault for pair in pairs)
    might_be_elsewhere = unread and not prompt_columns and not whole_dialogues
    without_prompt = sum(not pair.prompt for pair in pairs)
    if not columns and (might_be_elsewhere or without_prompt > len(pairs) / 20):
        advice = "name it with --prompt-column, or give --prompt-column '' if both sides begin with the question"
        raise data.Refusal(f"{source} has the columns {found!r:.300}, and it isn't clear where the prompt is: {advice}")
    if len({type(pair.prompt) for pair in pairs if not pair.fault}) > 1:
        raise data.Refusal(f"{source} mixes plain strings with messages: give --chat to read all as chats")
    if unread:
        print(f"These columns are not read: {unread!r:.300}")
    return pairs


def make_pair(row: data.Row, columns: Sequence[str], *, chat: bool) -> Pair:
    prompt = row.prompt(columns, chat=False)
    chosen, rejected = row.text_or_chat("chosen"), row.text_or_chat("rejected")
    if not chosen or not rejected or (columns and not prompt):
        pair = Pair(prompt, chosen, rejected, fault=INCOMPLETE)
    elif not (isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str)):
        pair = chat_pair(prompt, chosen, rejected)
    elif not chat:
        pair = plain_pair(prompt, chosen, rejected)
    elif prompt:
        if chosen.startswith(prompt) and rejected.startswith(prompt):  # the sides hold it again
            chosen, rejected = chosen.removeprefix(prompt).lstrip(), rejected.removeprefix(prompt).lstrip()
        pair = chat_pair(prompt, chosen, rejected)
    else:
        raise data.Refusal(f"{row.place}: --chat needs the question in a column: name it with --prompt-column")

    if not pair.fault:
        if isinstance(pair.prompt, str) and row.text("system"):
            raise data.Refusal(f"{row.place}: plain strings have no place for the column 'system': give --chat")
        pair = pair._replace(prompt=row.with_system_turn(pair.prompt))
    return pair._replace(question=data.question_of(prompt or pair.prompt))


def plain_pair(prompt: str, chosen: str, rejected: str) -> Pair:
    shared = os.path.commonprefix([chosen, rejected])
    if prompt and shared.startswith(prompt):  # the sides hold it again
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    elif not prompt or (prompt.strip() in shared and "Assistant:" in shared):  # the sides are whole texts
        prompt = prompt_in(shared)
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    elif lacks_space(prompt, chosen, rejected):
        chosen, rejected = f" {chosen}", f" {rejected}"
    if not (prompt and chosen.strip() and rejected.strip()):
        return Pair(prompt, chosen, rejected, fault=INCOMPLETE)
    has_users_turn = re.search(r"\n(Human|User):", chosen + rejected)
    return Pair(prompt, chosen, rejected, fault=EARLY_PARTING if has_users_turn else "")


def prompt_in(shared: str) -> str:
    """The beginning that two sides share, without the first words of the answers, which may be alike by chance."""
    # It ends at the last "Assistant:", or else after the last line or question, or else after the last whole word.
    for ending in (r".*Assistant:", r"\s*\S.*[\n?？]", r".*\S(?=\s)"):
        if found := re.match(ending, shared, re.DOTALL):
            return found[0]
    return shared.rstrip(string.ascii_letters)  # a language without spaces


def lacks_space(prompt: str, chosen: str, rejected: str) -> bool:
    """Whether a word would run into the next on both sides, as when a spreadsheet has trimmed the cells."""
    letter = r"[^\W\u0e00-\u0eff\u2e80-\u9fff]"  # not of Thai, Chinese or Japanese, which are written without spaces
    ends_a_word = re.fullmatch(rf"{letter}|[.,:;?!)\"']", prompt[-1])
    return bool(ends_a_word) and all(re.match(rf"[(\"]?{letter}", side) for side in (chosen, rejected))


def chat_pair(prompt: Text, chosen: Text, rejected: Text) -> Pair:
    *history, chosen_turn = whole_chat(prompt, chosen)
    *other_history, rejected_turn = whole_chat(prompt, rejected)
    turns = (chosen_turn, rejected_turn)
    fault = ""
    if history != other_history or any(turn["role"] != "assistant" for turn in turns):
        fault = EARLY_PARTING
    elif not history or any(not turn["content"] and len(turn) == 2 for turn in turns):
        fault = INCOMPLETE
    return Pair(history, [chosen_turn], [rejected_turn], fault=fault)


def whole_chat(prompt: Text, side: Text) -> Chat:
    """One side from its first message on. Some data sets have the prompt both in its own column and in each side."""
    messages = data.as_chat(side, "assistant")
    holds_the_prompt = data.question_of(prompt) in data.question_of(messages[:-1])
    opening = data.as_chat(prompt, "user") if prompt else []
    if holds_the_prompt:
        opening = [message for message in opening if message["role"] == "system" and message not in messages]
    return opening + messages
