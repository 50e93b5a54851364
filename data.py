"""From rows to prompts, and from prompts to batches of queries: `[positive]` + ` This film was a bit`.

python data.py [SOURCE]    prints the first 20 prompts of a file or a hub data set
"""

import argparse
import csv
import hashlib
import io
import itertools
import json
import os
import random
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import transformers
from transformers import PreTrainedTokenizerBase

Tokens = list[int]
Chat = list[dict[str, Any]]  # messages, each with a role and a content
Text = str | Chat
SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
MAX_BYTES = 10**9
CHARACTERS_PER_TOKEN = 32  # far more than any prose has
PROBE = " This film was"  # a prompt on which to check a tokenizer
NOT_UTF_8 = 'is not UTF-8, or holds NUL bytes: save it as UTF-8 (in Excel, "CSV UTF-8")'


@dataclass
class Prompt:
    """A row of the user's file, with its tokens."""

    tokens: Tokens  # what the model reads after the control
    question: str  # what tells it from other prompts
    text: Text | None = None  # what the reward is given. An opening has none: it may end within a character
    cells: dict[str, Any] = field(default_factory=dict)  # the other columns that the reward asks for


Episode = tuple[int, Prompt]  # a task's number, and a prompt


def make_prompt(text: Text, tokenizer: PreTrainedTokenizerBase, *, tokens: int, chat: bool, control: bool) -> Prompt:
    """The opening `tokens` tokens of a text, or with 0 all of it. With `chat`, it goes through the chat template."""
    if isinstance(text, list) and (tokens or not chat):
        raise Refusal("a list of messages needs a model with a chat template, --chat and --prompt-tokens 0")
    if tokens:
        opening = encode_opening(str(text), tokenizer, tokens=tokens)
        text = str(tokenizer.decode(opening))
        if not chat:
            return Prompt(opening, question=text)
    if chat:
        messages = as_chat(text, "user")
        check_chat(messages, tokenizer)
        return Prompt(encode(through_template(messages, tokenizer), tokenizer), question_of(text), messages)
    plain = without_start(str(text), tokenizer)
    if control and not plain.startswith(" "):
        plain = " " + plain
    return Prompt(encode(plain, tokenizer), question_of(text), text)


def encode_opening(text: str, tokenizer: PreTrainedTokenizerBase, *, tokens: int) -> Tokens:
    """The first `tokens` tokens of a text, after a space, which will separate it from the control."""
    characters = CHARACTERS_PER_TOKEN * (tokens + 1)  # so that a long review isn't tokenized whole
    return encode(" " + text[:characters], tokenizer)[:tokens]


def split_prompts(prompts: list[Prompt], *, held_out: int) -> tuple[list[Prompt], list[Prompt]]:
    """Training and held-out prompts. All copies of a question fall on one side, and one of them is measured."""
    by_question = {prompt.question: prompt for prompt in prompts}
    if len(by_question) < 2:
        advice = "if the texts open alike, raise --prompt-tokens" if prompts[1:] else "add texts, or lower --min-chars"
        raise Refusal(f"there are {len(by_question)} distinct prompts, and at least 2 are needed: {advice}")
    held_prompts = [by_question.pop(question) for question in held_out_questions(by_question, held_out)]
    return [prompt for prompt in prompts if prompt.question in by_question], held_prompts


def held_out_questions(questions: Iterable[str], count: int = 200) -> list[str]:
    """That many of the distinct questions, or a fifth if that is fewer. Their hashes decide, and no seed."""
    shuffled = sorted(set(questions), key=lambda text: hashlib.sha256(text.encode()).digest())
    if len(shuffled) < 2:
        raise Refusal(f"there are {len(shuffled)} distinct prompts, and at least 2 are needed, to hold one out")
    a_fifth = max(1, len(shuffled) // 5)
    return shuffled[: min(count, a_fifth)]


def draw_batch(
    prompts: list[Prompt], *, tasks: int, size: int, group_size: int = 1, seed: int, step: int
) -> list[Episode]:
    """A step's episodes. Tasks take turns, and each episode comes `group_size` times in a row."""
    groups = size // group_size
    drawn = random.Random(f"{seed} {step}").choices(prompts, k=groups)
    episodes = []
    for turn, prompt in enumerate(drawn, start=step * groups):
        task = turn % tasks
        episodes += [(task, prompt)] * group_size
    return episodes


def encode_control(task: str | None, tokenizer: PreTrainedTokenizerBase) -> Tokens:
    """What stands before a prompt: the tokenizer's start token if it adds one, then `[task]` as ordinary text."""
    with_special_tokens = tokenizer.encode("a")
    first_ordinary_token = tokenizer.encode("a", add_special_tokens=False)[0]
    start = with_special_tokens[: with_special_tokens.index(first_ordinary_token)]
    if not task:
        return start
    return start + tokenizer.encode(f"[{task}]", add_special_tokens=False)


def make_queries(episodes: list[Episode], controls: list[Tokens]) -> list[Tokens]:
    """What the model reads before it responds: control + prompt."""
    return [controls[task] + prompt.tokens for task, prompt in episodes]


def first_tokens(response: Tokens, length: int) -> Tokens:
    """The first `length` tokens of a response, without its padding."""
    return [token for token in response[:length] if token >= 0]


def decode(
    prompts: list[Prompt], responses: list[Tokens], tokenizer: PreTrainedTokenizerBase, stop_at: Collection[int] = ()
) -> tuple[list[Text], list[str]]:
    """Prompts and responses as text. They are decoded together, since a character's bytes may span the two.

    Start, end and padding tokens are removed. Other special tokens stay, so that a reward can pay for `<answer>`.
    """
    special_ends = tokenizer.added_tokens_decoder.keys() & stop_at
    hidden = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *special_ends}

    def text_of(tokens: Tokens) -> str:
        return str(tokenizer.decode([token for token in tokens if token not in hidden]))

    prompt_texts, response_texts = [], []
    for prompt, response in zip(prompts, responses, strict=True):
        whole = text_of(prompt.tokens + response)
        beginning = os.path.commonprefix([whole, text_of(prompt.tokens)])  # without half a character at its end
        prompt_texts.append(prompt.text or beginning)
        response_texts.append(whole.removeprefix(beginning))
    return prompt_texts, response_texts


# The method ends here. The rest handles chats, checks the tokenizer, reads files, and is the command line.


def encode(text: str, tokenizer: PreTrainedTokenizerBase) -> Tokens:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def without_start(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """A text that was made with a chat template may already open with the start token that the tokenizer adds."""
    return text.removeprefix(str(tokenizer.decode(encode_control(None, tokenizer))))


def as_chat(text: Text, role: str) -> Chat:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def question_of(text: Text) -> str:
    """The same for a text, for that text as a user's turn, and for that turn after a system turn."""
    turns = [message["content"] for message in as_chat(text, "user") if message["role"] != "system"]
    return "\n\n".join(turns).strip()


def through_template(chat: Chat, tokenizer: PreTrainedTokenizerBase, *, finished: bool = False) -> str:
    """A chat as the model reads it, special tokens included. An unfinished one is waiting for its answer."""
    if not tokenizer.chat_template:
        raise Refusal(f"{tokenizer.name_or_path} has no chat template, so it can't read a chat: use a chat model")
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=not finished))
    except Exception as error:  # a template is a program, and can raise anything
        raise Refusal(f"the chat template refuses the chat that opens with {chat[0]!r:.80}: {error}") from error


def check_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> None:
    question = question_of(chat)
    if chat[-1]["role"] == "assistant":
        raise Refusal(f"the prompt {question!r:.60} already ends in an answer: leave that message out")
    if any(token and token in question for token in (tokenizer.bos_token, tokenizer.eos_token)):
        raise Refusal(
            f"the prompt {question!r:.60} has been through a chat template: give --no-chat to read it as it is"
        )


class Refusal(ValueError):
    """Bad input, not a bug: the command line shows it as one line, without a traceback."""


def check_controls(tasks: Sequence[str | None], tokenizer: PreTrainedTokenizerBase) -> None:
    """Training joins a control's tokens to a prompt's. A user of the export tokenizes the two as one text."""
    prompt = tokenizer.encode(PROBE, add_special_tokens=False)
    queries = [encode_control(task, tokenizer) + prompt for task in tasks]
    for task, query in zip(tasks, queries, strict=True):
        text = f"[{task}]{PROBE}" if task else PROBE
        if tokenizer.encode(text) != query:
            whole, joined = map(tokenizer.convert_ids_to_tokens, (tokenizer.encode(text), query))
            raise Refusal(f"the tokenizer of --model reads {text!r} as {whole}, but training would see {joined}")
    if len(set(map(tuple, queries))) < len(queries):
        raise Refusal("the tokenizer of --model gives two tasks the same control: choose other names in --tasks")


@dataclass
class Row:
    """One row of a file or a data set. Names of columns match in any case."""

    place: str  # such as "reviews.csv, line 3"
    cells: dict[str, Any]  # by the folded name of their column

    def get(self, column: str) -> Any:
        cell = self.cells.get(fold(column))
        return None if cell != cell else cell  # pandas writes an empty cell as NaN

    def text(self, column: str) -> str:
        """A cell as it was written, or "" if it is blank."""
        cell = self.get(column)
        if isinstance(cell, bool) or not isinstance(cell, str | int | float | None):
            raise Refusal(f"{self.place}: the column {column!r} holds {cell!r:.40}, which is not text")
        text = "" if cell is None else str(cell)
        if re.search("[\0\ud800-\udfff]", text):  # UTF-16 without its byte-order mark, or half a character
            raise Refusal(f"{self.place} {NOT_UTF_8}")
        return "" if text.isspace() else text

    def text_or_chat(self, column: str) -> Text:
        cell = self.get(column)
        if not isinstance(cell, list):
            if re.match(r"""\s*\[\s*\{\s*['"](role|content)['"]""", self.text(column)):
                raise Refusal(f"{self.place}: {column!r} holds messages written out as text: save them as JSON lists")
            return self.text(column)
        messages = []
        for message in cell:
            if not isinstance(message, dict) or not isinstance(message.get("role"), str):
                raise Refusal(f"{self.place}: {cell!r:.60} is not text, nor a list of messages with role and content")
            content = Row(self.place, message).text("content")
            filled = {key: part for key, part in message.items() if part not in (None, "", [])}  # Parquet adds nulls
            messages.append(filled | {"content": content})
        return messages

    def prompt(self, columns: Sequence[str], *, chat: bool) -> Text:
        """Several columns of text are joined with a blank line. For a chat, the column `system` is the system turn."""
        parts = [part for column in columns if (part := self.text_or_chat(column))]
        texts = [part for part in parts if isinstance(part, str)]
        prompt: Text = "\n\n".join(texts)
        if len(texts) < len(parts):
            prompt = [message for part in parts for message in as_chat(part, "user")]
        return self.with_system_turn(prompt) if chat and prompt else prompt

    def with_system_turn(self, prompt: Text) -> Text:
        system = self.text("system")
        if not system or as_chat(prompt, "user")[0]["role"] == "system":
            return prompt
        return as_chat(system, "system") + as_chat(prompt, "user")


def read_texts(source: str, column: str = "text") -> Iterator[Text]:
    """The non-empty texts of a column, or of several with commas, in order and unchanged."""
    columns = column.split(",")
    for row in read_rows(source, dict.fromkeys(columns, "name yours with --text-column")):
        if text := row.prompt(columns, chat=False):
            yield text


def read_rows(source: str, needed: Mapping[str, str]) -> Iterator[Row]:
    """The rows of a file, or of a hub data set's train split. `needed` has columns, with advice for a missing one."""
    path = Path(source)
    is_file = path.is_file() or path.suffix.lower() in SUFFIXES or (path.is_absolute() and not path.is_dir())
    try:
        for place, cells in read_file(path, needed) if is_file else numbered(read_hub(source)):
            if not isinstance(cells, dict):  # a bare text
                cells = {} if cells is None else {next(iter(needed)): cells}
            row = Row(f"{source}, {place}", {fold(name): cell for name, cell in cells.items()})
            for column, advice in needed.items():
                if cells and fold(column) not in row.cells:
                    raise Refusal(f"{place} has no column {column!r} among {list(cells)!r:.300}: {advice}")
            if any(cell not in (None, "") for cell in cells.values()):
                yield row
    except UnicodeError:
        raise Refusal(f"{source} {NOT_UTF_8}") from None
    except (Refusal, csv.Error, RecursionError) as error:
        raise Refusal(f"{source}: {error}") from error


def read_file(path: Path, needed: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Each row's place, with its cells by column or its bare text."""
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"the limit for a file is {MAX_BYTES / 1e9:g} GB: use a part of it")
    if suffix not in SUFFIXES:
        raise Refusal(f"save it as one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        yield from numbered(read_parquet(path))
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".txt":
            yield from numbered((line.removesuffix("\n") for line in file), "line")
        elif suffix in (".csv", ".tsv"):
            yield from read_table(file, needed)
        elif suffix == ".jsonl" or holds_json_lines(file):
            for line, text in enumerate(file, 1):
                yield f"line {line}", parse_json(text.rstrip(), line)
        else:
            yield from numbered(read_json(file))


def read_table(file: TextIO, needed: Mapping[str, str]) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_BYTES)
    header_line, delimiter, header = find_header(file, *next(iter(needed.items())))
    names = [fold(name) for name in header]
    if twice := [column for column in needed if names.count(fold(column)) > 1]:
        raise Refusal(f"two columns are named {twice[0]!r}: rename one")
    last_needed = max(names.index(fold(column)) for column in needed if fold(column) in names)
    # In a file of one column, a comma or a semicolon is part of the text.
    delimiter = delimiter if len(header) > 1 else "\0"
    spaced = len(header) > 1 and header[1].startswith(" ")  # as in `question, answer`
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = header_line + 1  # where the next row starts
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has")
            if any(holds_rows(cell, delimiter) for cell in row):
                raise csv.Error("a quote swallows the rows below it")
            if len(row) <= last_needed and any(map(str.isalpha, "".join(row))):
                raise Refusal(f"line {line} has too few cells to reach the column {header[last_needed]!r}")
            yield f"line {line}", dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        advice = "put the text in double quotes, and double the quotes inside it"
        raise Refusal(f"line {line}: {error}: {advice}") from error


def find_header(file: TextIO, column: str, advice: str) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the first row that names the column. Titles may stand above it, but no data."""
    seen: list[list[str]] = []
    for line, text in enumerate(itertools.islice(file, 20), 1):
        if "\0" in text:
            raise UnicodeError
        for delimiter in ",;\t":
            row = next(csv.reader([text], delimiter=delimiter))
            cells = [cell for cell in row if cell.strip()]
            under_a_row = line > 1 and len(seen[-3]) >= max(len(cells), 2)  # the line above, by the same delimiter
            mixed = 0 < sum(map(str.isdigit, cells)) < len(cells)  # numbers beside words
            is_data = under_a_row or (mixed and (line > 1 or column.isdigit()))
            if not is_data and any(fold(cell) == fold(column) for cell in cells):
                return line, delimiter, row
            seen.append(cells)
    likeliest = max(seen[:15], key=lambda cells: min(len(cells), 2), default=[])
    raise Refusal(f"no column {column!r} in the header {likeliest!r:.300}: {advice}, or add a header if there is none")


def holds_rows(cell: str, delimiter: str) -> bool:
    """Whether a cell holds tab-separated rows. Many such files quote nothing, so a text may well open with a quote."""
    return delimiter == "\t" and "\n" in cell and "\t" in cell


def holds_json_lines(file: TextIO) -> bool:
    """Whether a file opens with an object on each of two lines. `datasets` gives such files the suffix .json."""
    openings = [line[0] for line in itertools.islice(filter(str.strip, file), 2)]
    file.seek(0)
    return openings == ["{", "{"]


def read_json(file: TextIO) -> list[Any]:
    """The rows of a list, or of an object of columns."""
    value = parse_json(file.read(), 1)
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    columns = {name: cells for name, cells in value.items() if isinstance(cells, list)}
    if len(set(map(len, columns.values()))) > 1:
        raise Refusal("its columns are not equally long")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)] or [value]


def parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_float=WrittenNumber) if text.strip() else None
    except json.JSONDecodeError as error:
        advice = "a .jsonl file has a value on each line, and a .json file just one"
        raise Refusal(f"line {first_line + error.lineno - 1} is not JSON ({error.msg}): {advice}") from error


class WrittenNumber(float):
    """As text, 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            for batch in table.iter_batches(1000):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise Refusal(error) from error


def read_hub(name: str) -> Iterator[dict[str, Any]]:
    import datasets  # slow to import, and files don't need it

    try:
        dataset = datasets.load_dataset(name, split="train")
    except Exception as error:  # the hub and its files can raise anything
        raise OSError(error) from error
    for batch in dataset.with_format("arrow").iter(1000):
        yield from batch.to_pylist()


def numbered(rows: Iterable[Any], unit: str = "row") -> Iterator[tuple[str, Any]]:
    return ((f"{unit} {number}", row) for number, row in enumerate(rows, 1))


def fold(column: str) -> str:
    return column.strip().casefold()


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the first 20 prompts, one per line.")
    parser.add_argument("source", nargs="?", default="stanfordnlp/imdb", help="file or hub name; default: %(default)s")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="the model whose tokenizer is used; default: %(default)s"
    )
    parser.add_argument("--prompt-tokens", type=int, default=5, help="0: the whole text; default: %(default)s")
    parser.add_argument("--text-column", default="text", help="the column that holds the texts; default: %(default)s")
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every character
    transformers.logging.set_verbosity_error()
    if args.prompt_tokens < 0:
        sys.exit("error: --prompt-tokens must be at least 0")
    try:
        texts = list(itertools.islice(read_texts(args.source, args.text_column), 20))
    except (Refusal, OSError) as error:
        sys.exit(f"error: can't read prompts from {args.source}: {' '.join(str(error).split())}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except Exception as error:  # the hub and its files can raise anything
        sys.exit(f"error: can't load --model {args.model}: {' '.join(str(error).split())}")
    prompts = [question_of(text) for text in texts]
    if args.prompt_tokens:
        prompts = [
            str(tokenizer.decode(encode_opening(text, tokenizer, tokens=args.prompt_tokens))) for text in prompts
        ]
    if not any(prompts):
        sys.exit(f"error: {args.source} holds no text, or {args.model} has no tokenizer")
    for text in prompts:  # with line breaks and terminal codes as escapes
        print(re.sub(r"[\0-\b\n-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text))


if __name__ == "__main__":
    main()
