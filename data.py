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
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase

Tokens = list[int]
Episode = tuple[int, Tokens]  # a task's number, and a prompt
SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
MAX_BYTES = 10**9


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


def make_queries(episodes: list[Episode], controls: list[Tokens]) -> Tensor:
    """Control + prompt, (batch, query). Padding is -1, on the left, so that all responses start in one column."""
    queries = [controls[task] + prompt for task, prompt in episodes]
    width = max(map(len, queries))
    padded = [[-1] * (width - len(query)) + query for query in queries]
    return torch.tensor(padded)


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


# The method ends here. The rest reads files and data sets, and is the command line.


class Refusal(ValueError):
    """Bad input, not a bug: the command line shows it as one line, without a traceback."""


def read_texts(source: str, column: str = "text") -> Iterator[str]:
    """The non-empty texts of a file or of a hub data set's train split, in order and unchanged."""
    with refusing(source):
        for cell in read_cells(source, column):
            if cell is not None and not isinstance(cell, str):
                raise Refusal(f"the column {column!r} holds {cell!r:.40}, which is not text")
            if cell and b"\0" in cell.encode():  # UTF-16 without its byte-order mark
                raise UnicodeError
            if cell and not cell.isspace():
                yield cell


def read_cells(source: str, column: str) -> Iterator[Any]:
    """Every cell of a column, whatever it holds, so that the columns of one source line up."""
    path = Path(source)
    is_file = path.is_file() or path.suffix.lower() in SUFFIXES or (path.is_absolute() and not path.is_dir())
    return read_file(path, column) if is_file else read_hub(source, column)


@contextmanager
def refusing(source: str) -> Iterator[None]:
    """Turn what goes wrong in reading into a refusal that names the source."""
    try:
        yield
    except UnicodeError:
        raise Refusal(f'{source} is not UTF-8, or holds NUL bytes: save it as UTF-8 (in Excel, "CSV UTF-8")') from None
    except (Refusal, csv.Error) as error:
        raise Refusal(f"{source}: {error}") from error


def read_file(path: Path, column: str) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"the limit for a file is {MAX_BYTES / 1e9:g} GB: use a part of it")
    if suffix not in SUFFIXES:
        raise Refusal(f"save it as one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        yield from read_parquet(path, column)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".txt":
            yield from (line.removesuffix("\n") for line in file)
        elif suffix in (".csv", ".tsv"):
            yield from read_table(file, column)
        else:
            yield from read_json(file, column, lines=suffix == ".jsonl")


def read_table(file: TextIO, column: str) -> Iterator[str]:
    csv.field_size_limit(MAX_BYTES)
    header_line, delimiter, header = find_header(file, column)
    index = header.index(find_column(header, column))
    # In a file of one column, a comma or a semicolon is part of the text.
    reader = csv.reader(file, delimiter=delimiter if len(header) > 1 else "\0", strict=True)
    line = header_line + 1  # where the next row starts
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has")
            if len(header) > 1 and any(holds_rows(cell, delimiter) for cell in row):
                raise csv.Error("a quote swallows the rows below it")
            if len(row) <= index and any(map(str.isalpha, "".join(row))):
                raise Refusal(f"line {line} has too few cells to reach the column {column!r}")
            yield from row[index : index + 1] or [""] * bool(row)  # so that all columns are equally long
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        advice = "put the text in double quotes, and double the quotes inside it"
        raise Refusal(f"line {line}: {error}: {advice}") from error


def find_header(file: TextIO, column: str) -> tuple[int, str, list[str]]:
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
            if not is_data and any(same_name(cell, column) for cell in cells):
                return line, delimiter, row
            seen.append(cells)
    likeliest = max(seen[:15], key=lambda cells: min(len(cells), 2), default=[])
    advice = "name yours with --text-column, or add a header as the first line if there is none"
    raise Refusal(f"no column {column!r} in the header {likeliest!r:.300}: {advice}")


def holds_rows(cell: str, delimiter: str) -> bool:
    """Whether a cell holds tab-separated rows. Many such files quote nothing, so a text may well open with a quote."""
    return delimiter == "\t" and "\n" in cell and "\t" in cell


def read_json(file: TextIO, column: str, *, lines: bool) -> Iterator[Any]:
    """Strings, objects that have the column, or one object of columns. A number stays the text it was."""
    for line, text in enumerate(file if lines else [file.read()], 1):
        try:
            value = json.loads(text, parse_int=str, parse_float=str) if text.strip() else None
        except json.JSONDecodeError as error:
            misnamed = text.strip() in ("[", "{") if lines else error.msg == "Extra data"
            advice = ": name a file .jsonl if it has a value on each line, and .json if just one" if misnamed else ""
            raise Refusal(f"line {line if lines else error.lineno} is not JSON ({error.msg}){advice}") from error
        for number, row in enumerate(value if isinstance(value, list) and not lines else [value], line):
            if not isinstance(row, dict):
                yield row
            elif row:
                cell = row[find_column(list(row), column, where=f"{'line' if lines else 'row'} {number} has ")]
                yield from cell if isinstance(cell, list) and row is value and not lines else [cell]


def read_parquet(path: Path, column: str) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as table:
            name = find_column(table.schema_arrow.names, column)
            for batch in table.iter_batches(1000, columns=[name]):
                yield from batch[name].to_pylist()
    except pyarrow.ArrowException as error:
        raise Refusal(error) from error


def read_hub(name: str, column: str) -> Iterator[Any]:
    import datasets  # slow to import, and files don't need it

    try:
        dataset = datasets.load_dataset(name, split="train")
    except ValueError as error:
        cause = str(error).split(". ")[0].split("\n")[0]  # the rest is advice for callers of `datasets`
        raise Refusal(f"{cause}: save the part that you want with `to_parquet`, and give that file") from error
    yield from dataset[find_column(dataset.column_names, column)]


def same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()


def find_column(names: Sequence[str], column: str, where: str = "") -> str:
    for name in names:
        if same_name(name, column):
            return name
    raise Refusal(f"{where}no column {column!r} among {list(names)!r:.300}: name yours with --text-column")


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
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompts = list(make_prompts(texts, tokenizer, tokens=args.prompt_tokens))
    except Exception as error:  # the hub and its files can raise anything
        in_a_loader = re.search("from_pretrained|load_dataset", traceback.format_exc())
        if not isinstance(error, Refusal | OSError) and not in_a_loader:
            raise
        sys.exit(f"error: can't read prompts from {args.source}: {' '.join(str(error).split())}")
    if not prompts:
        sys.exit(f"error: {args.source} holds no text, or {args.model} has no tokenizer")
    for text in tokenizer.batch_decode(prompts):  # with line breaks and terminal codes as escapes
        print(re.sub(r"[\0-\b\n-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text))


if __name__ == "__main__":
    main()
