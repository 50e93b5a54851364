"""From the rows of a user's file to prompts, or to a refusal that says what is wrong with them."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

import data
import reward
from run import rows
from run.defaults import Settled
from run.refusal import Refusal

RULES = 2  # by which rows become prompts. A run records them, and one that has an older number goes on under those


def read_prompts(
    s: Settled, tokenizer: PreTrainedTokenizerBase, *, columns: Sequence[str], needed_columns: Sequence[str]
) -> list[data.Prompt]:
    """Each prompt keeps its cells of the `columns`, for the reward. It can't do without the `needed_columns`."""
    text_columns = s.text_column.split(",")
    needed = dict.fromkeys(text_columns, "name yours with --text-column")
    needed |= dict.fromkeys(needed_columns, "the reward function asks for it")
    prompts = []
    for row in rows.read_rows(str(s.data), needed):
        text = row.prompt(text_columns, chat=s.chat)
        if len(reward.plain_prompt(text)) > s.min_chars:
            if isinstance(text, list) and (s.prompt_tokens or not s.chat):
                raise Refusal("a list of messages needs a model with a chat template, --chat and --prompt-tokens 0")
            if s.chat:
                check_chat(data.as_chat(text, "user"), tokenizer)
            prompt = data.make_prompt(text, tokenizer, tokens=s.prompt_tokens, chat=s.chat, control=not s.no_control)
            prompt.cells = {column: row.get(column) for column in columns if rows.fold(column) in row.cells}
            prompts.append(prompt)
        if len(prompts) == s.max_prompts:
            break
    prompts = [prompt for prompt in prompts if prompt.tokens]
    if (distinct := len({prompt.question for prompt in prompts})) < 2:
        advice = "if the texts open alike, raise --prompt-tokens" if prompts[1:] else "add texts, or lower --min-chars"
        raise Refusal(f"there are {distinct} distinct prompts, and at least 2 are needed: {advice}")
    return prompts


def split(prompts: list[data.Prompt], count: int, rules: int) -> tuple[list[data.Prompt], list[data.Prompt]]:
    training, held_out = data.split_prompts(prompts, held_out=count)
    if rules < 2:  # only the last copy of a question was measured
        last = {prompt.question: prompt for prompt in prompts}
        held_out = [last[question] for question in data.held_out_questions(last, count)]
    return training, held_out


def check_chat(chat: data.Chat, tokenizer: PreTrainedTokenizerBase) -> None:
    question = data.question_of(chat)
    if chat[-1]["role"] == "assistant":
        raise Refusal(f"the prompt {question!r:.60} already ends in an answer: leave that message out")
    if any(token and token in question for token in (tokenizer.bos_token, tokenizer.eos_token)):
        advice = "give --no-chat to read it as it is"
        raise Refusal(f"the prompt {question!r:.60} has been through a chat template: {advice}")
    through_template(chat, tokenizer, add_generation_prompt=True)


def through_template(chat: data.Chat, tokenizer: PreTrainedTokenizerBase, **options: Any) -> str:
    """A chat as the model reads it, special tokens included."""
    if not tokenizer.chat_template:
        raise Refusal(f"{tokenizer.name_or_path} has no chat template, so it can't read a chat: use a chat model")
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))
    except Exception as error:  # a template is a program, and can raise anything
        opening = f"{chat[0]!r:.80}"
        raise Refusal(f"the chat template of {tokenizer.name_or_path} refuses the chat {opening}: {error}") from error


def typed_queries(text: str, config: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> list[data.Tokens]:
    """A text from the command line, whole, as the run of that config would have put it to the model for each task."""
    chat, control = config["chat"], not config["no_control"]
    after_a_space = control or bool(config["prompt_tokens"]) or not text
    prompt = data.make_prompt(text, tokenizer, tokens=0, chat=chat, control=after_a_space)
    controls = data.make_controls(config["tasks"], tokenizer, chat=chat, control=control)
    return data.make_queries([(task, prompt) for task in range(len(controls))], controls)
