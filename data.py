"""From texts to prompts, and from prompts to batches of queries: `[positive]` + ` This film was a bit`.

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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import transformers
from transformers import PreTrainedTokenizerBase

Tokens = list[int]
Episode = tuple[int, Tokens]  # a task's number, and a prompt
SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
MAX_BYTES = 10**9
PROBE = " This film was"  # a prompt on which to check a tokenizer
NOT_UTF_8 = 'is not UTF-8, or holds NUL bytes: save it as UTF-8 (in Excel, "CSV UTF-8")'


def make_prompts(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, *, tokens: int) -> Iterator[Tokens]:
    """The first `tokens` tokens of each text, after a space, which will separate it from the control."""
    characters = 32 * (tokens + 1)  # far more than those tokens need, and far less than a whole review
    openings = (" " + text[:characters] for text in texts)
    while chunk := list(itertools.islice(openings, 1000)):
        encoded = tokenizer(chunk, add_special_tokens=False, verbose=False)
        yield from (ids[:tokens] for ids in encoded.input_ids if ids)


def split_prompts(
    prompts: list[Tokens], tokenizer: PreTrainedTokenizerBase, *, held_out: int
) -> tuple[list[Tokens], list[Tokens]]:
    """Training and held-out prompts. The hash of a prompt's text decides, so its copies all fall on one side."""
    texts = tokenizer.batch_decode(prompts) if prompts else []
    distinct = dict(zip(texts, prompts, strict=True))
    if len(distinct) < 2:
        advice = "the texts open alike, so raise --prompt-tokens" if prompts[1:] else "add texts, or lower --min-chars"
        raise Refusal(f"--data gives {len(distinct)} distinct prompts, and at least 2 are needed: {advice}")
    shuffled = sorted(distinct, key=lambda text: hashlib.sha256(text.encode()).digest())
    a_fifth = max(1, len(distinct) // 5)
    held_texts = shuffled[: min(held_out, a_fifth)]
    held = {text: distinct[text] for text in held_texts}
    training = [prompt for text, prompt in zip(texts, prompts, strict=True) if text not in held]
    return training, list(held.values())


def draw_batch(
    prompts: list[Tokens], *, tasks: int, size: int, group_size: int = 1, seed: int, step: int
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
    return [controls[task] + prompt for task, prompt in episodes]


def first_tokens(response: Tokens, length: int) -> Tokens:
    """The first `length` tokens of a response, without its padding."""
    return [token for token in response[:length] if token >= 0]


def decode(
    prompts: list[Tokens], responses: list[Tokens], tokenizer: PreTrainedTokenizerBase
) -> tuple[list[str], list[str]]:
    """Prompts and responses as text, decoded together, since a character's bytes may span the two."""
    joined = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    whole_texts = tokenizer.batch_decode(joined, skip_special_tokens=True)
    lone_prompts = tokenizer.batch_decode(prompts, skip_special_tokens=True)
    prompt_texts, response_texts = [], []
    for whole_text, lone_prompt in zip(whole_texts, lone_prompts, strict=True):
        prompt_text = os.path.commonprefix([whole_text, lone_prompt])  # without half a character at its end
        prompt_texts.append(prompt_text)
        response_texts.append(whole_text.removeprefix(prompt_text))
    return prompt_texts, response_texts


# The method ends here. The rest checks the tokenizer, reads files and data sets, and is the command line.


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


def read_texts(source: str, column: str = "text") -> Iterator[str]:
    """The non-empty texts of a column, in order and unchanged."""
    for row in read_rows(source, {column: "name yours with --text-column"}):
        if text := row.text(column):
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
    reader = csv.reader(file, delimiter=delimiter if len(header) > 1 else "\0", strict=True)
    line = header_line + 1  # where the next row starts
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has")
            if len(header) > 1 and any(holds_rows(cell, delimiter) for cell in row):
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
    parser.add_argument("--prompt-tokens", type=int, default=5, help="tokens per prompt; default: %(default)s")
    parser.add_argument("--text-column", default="text", help="the column that holds the texts; default: %(default)s")
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every character
    transformers.logging.set_verbosity_error()
    if args.prompt_tokens < 1:
        sys.exit("error: --prompt-tokens must be at least 1")
    try:
        texts = list(itertools.islice(read_texts(args.source, args.text_column), 20))
    except (Refusal, OSError) as error:
        sys.exit(f"error: can't read prompts from {args.source}: {' '.join(str(error).split())}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except Exception as error:  # the hub and its files can raise anything
        sys.exit(f"error: can't load --model {args.model}: {' '.join(str(error).split())}")
    prompts = list(make_prompts(texts, tokenizer, tokens=args.prompt_tokens))
    if not prompts:
        sys.exit(f"error: {args.source} holds no text, or {args.model} has no tokenizer")
    for text in tokenizer.batch_decode(prompts):  # with line breaks and terminal codes as escapes
        print(re.sub(r"[\0-\b\n-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text))


if __name__ == "__main__":
    main()
