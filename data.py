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
    openings = (" " + text[: 32 * (tokens + 1)] for text in texts)  # no need to tokenize a whole review
    while chunk := list(itertools.islice(openings, 1000)):
        yield from (ids[:tokens] for ids in tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids if ids)


def split_prompts(
    prompts: list[Tokens], tokenizer: PreTrainedTokenizerBase, *, held_out: int
) -> tuple[list[Tokens], list[Tokens]]:
    """Training and held-out prompts. The hash of a prompt's text decides, so its copies all fall on one side."""
    texts = tokenizer.batch_decode(prompts) if prompts else []
    distinct = dict(zip(texts, prompts, strict=True))
    if len(distinct) < 2:
        raise Refusal(f"--data gives {len(distinct)} distinct prompts: at least 2 are needed, to hold one out")
    shuffled = sorted(distinct, key=lambda text: hashlib.sha256(text.encode()).digest())
    count = min(held_out, max(1, len(distinct) // 5))
    held = {text: distinct[text] for text in shuffled[:count]}
    training = [prompt for text, prompt in zip(texts, prompts, strict=True) if text not in held]
    return training, list(held.values())


def draw_batch(
    prompts: list[Tokens], *, tasks: int, size: int, group_size: int = 1, seed: int, step: int
) -> list[Episode]:
    """A step's episodes. Tasks take turns, and each episode comes `group_size` times in a row."""
    groups = size // group_size
    drawn = random.Random(f"{seed} {step}").choices(prompts, k=groups)
    return [((step * groups + i) % tasks, prompt) for i, prompt in enumerate(drawn) for _ in range(group_size)]


def encode_control(task: str | None, tokenizer: PreTrainedTokenizerBase) -> Tokens:
    """What stands before a prompt: the tokenizer's start token if it adds one, then `[task]` as ordinary text."""
    start = [i for i in tokenizer.encode("a")[:1] if i in tokenizer.all_special_ids and i != tokenizer.unk_token_id]
    return start + (tokenizer.encode(f"[{task}]", add_special_tokens=False) if task else [])


def make_queries(episodes: list[Episode], controls: list[Tokens]) -> Tensor:
    """Control + prompt, (batch, query). Padding is -1, on the left, so that all responses start in one column."""
    queries = [controls[task] + prompt for task, prompt in episodes]
    width = max(map(len, queries))
    return torch.tensor([[-1] * (width - len(query)) + query for query in queries])


def decode(
    prompts: list[Tokens], responses: list[Tokens], tokenizer: PreTrainedTokenizerBase
) -> tuple[list[str], list[str]]:
    """Prompts and responses as text, decoded together, since a character's bytes may span the two."""
    wholes = tokenizer.batch_decode([p + r for p, r in zip(prompts, responses, strict=True)], skip_special_tokens=True)
    alone = tokenizer.batch_decode(prompts, skip_special_tokens=True)
    heads = [os.path.commonprefix(pair) for pair in zip(alone, wholes, strict=True)]
    return heads, [whole[len(head) :] for head, whole in zip(heads, wholes, strict=True)]


class Refusal(ValueError):
    """Bad input, not a bug: the command line shows it as one line, without a traceback."""


def read_texts(source: str, column: str = "text") -> Iterator[str]:
    """The non-empty texts of a file or of a hub data set's train split, in order and unchanged."""
    path = Path(source)
    is_file = path.is_file() or path.suffix.lower() in SUFFIXES or (path.is_absolute() and not path.is_dir())
    try:
        for cell in read_file(path, column) if is_file else read_hub(source, column):
            if cell is not None and not isinstance(cell, str):
                raise Refusal(f"the column {column!r} holds {cell!r:.40}, which is not text")
            if cell and b"\0" in cell.encode():  # UTF-16 without its byte-order mark
                raise UnicodeError
            if cell and not cell.isspace():
                yield cell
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
    """The header is the first row that names the column, and the delimiter is the one under which it does."""
    csv.field_size_limit(MAX_BYTES)
    rows = ((n, d, next(csv.reader([line], delimiter=d))) for n, line in enumerate(file, 1) for d in ",;\t")
    top = []
    for number, delimiter, header in rows:  # noqa: B007
        if any(same_name(name, column) for name in header) or "\0" in "".join(header):
            break
        if number <= 5:
            top.append(header)
    else:
        header = max(top, key=lambda row: min(sum(map(bool, row)), 2), default=[])  # the likeliest, for the message
    index = header.index(find_column(header, column))
    # In a file of one column, a comma or a semicolon is part of the text.
    reader = csv.reader(file, delimiter=delimiter if len(header) > 1 else "\0", strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has")
            yield from row[index : index + 1]
    except csv.Error as error:
        advice = "put the text in double quotes, and double the quotes inside it"
        raise Refusal(f"line {number + reader.line_num}: {error}: {advice}") from error


def read_json(file: TextIO, column: str, *, lines: bool) -> Iterator[Any]:
    """Strings, objects that have the column, or one object of columns. A number stays the text it was."""
    names: dict[str, None] = {}
    for number, text in enumerate(file if lines else [file.read()]):
        try:
            value = json.loads(text, parse_int=str, parse_float=str) if text.strip() else None
        except json.JSONDecodeError as error:
            raise Refusal(f"line {number + (1 if lines else error.lineno)} is not JSON: {error.msg}") from error
        for row in value if isinstance(value, list) and not lines else [value]:
            if isinstance(row, dict):
                names |= dict.fromkeys(row)
                cell = next((row[name] for name in row if same_name(name, column)), None)
                yield from cell if isinstance(cell, list) and row is value and not lines else [cell]
            else:
                yield row
    if names:
        find_column(list(names), column)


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
        raise Refusal(error) from error
    yield from dataset[find_column(dataset.column_names, column)]


def same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()


def find_column(names: Sequence[str], column: str) -> str:
    if "\0" in "".join(names):
        raise UnicodeError
    for name in names:
        if same_name(name, column):
            return name
    raise Refusal(f"no column {column!r} among {list(names)!r:.300}: name yours with --text-column")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the first 20 prompts, one a line.")
    parser.add_argument("source", nargs="?", default="stanfordnlp/imdb", help="file or hub name; default: %(default)s")
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer; default: %(default)s")
    parser.add_argument("--prompt-tokens", type=int, default=5)
    parser.add_argument("--text-column", default="text")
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
        if not isinstance(error, Refusal | OSError) and not re.search(
            "from_pretrained|load_dataset", traceback.format_exc()
        ):
            raise
        sys.exit(f"error: can't read prompts from {args.source}: {' '.join(str(error).split())}")
    if not prompts:
        sys.exit(f"error: {args.source} holds no text, or {args.model} no tokenizer")
    for text in tokenizer.batch_decode(prompts):  # with line breaks and terminal codes as escapes
        print(re.sub(r"[\0-\b\n-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text))


if __name__ == "__main__":
    main()
