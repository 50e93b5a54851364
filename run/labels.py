"""Texts with their labels, from any source that `data.read_texts` reads."""

import re
from pathlib import Path
from typing import Any

import data
from run.errors import Refusal

Example = tuple[str, int]  # a text, and the number of its class
NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?", re.ASCII)


def read_labelled(source: str, positive_label: str | None = None) -> tuple[list[Example], list[str]]:
    """The examples, and the names of their classes. Two classes are named NEGATIVE and POSITIVE, in that order."""
    if len(set(data.read_texts(source))) < 2:  # this also refuses every kind of bad file
        raise Refusal(f"{source} needs at least 2 distinct texts, to hold one out")
    texts = read_column(source, "text")
    try:
        labels = [] if source.lower().endswith(".txt") else read_column(source, "label")
    except data.Refusal:
        labels = []
    if len(labels) != len(texts):
        raise Refusal(f"{source} needs a column 'label', with a class for every text")
    rows = [(text, label_name(label)) for text, label in zip(texts, labels, strict=True) if text and text.strip()]
    for text, label in rows:
        if not label:
            raise Refusal(f"{source} has no label for the text {text!r:.60}")

    found = sorted({label for _, label in rows})
    if len(found) < 2:
        raise Refusal(f"{source} has a single class, {found[0]!r}: a classifier needs at least two")
    words = [label for label in found if not NUMBER.fullmatch(label)]
    if 0 < len(words) < len(found):  # "n/a" among 0 and 1 is no third class
        raise Refusal(f"{source} has the label {words[0]!r:.40} among numbers: mend it, or name every class in words")
    if len(found) == 2:
        positive = find_positive(found, positive_label)
        print(f"The label {positive!r} counts as positive.")
        return [(text, int(label == positive)) for text, label in rows], ["NEGATIVE", "POSITIVE"]
    print(f"There are {len(found)} classes: {found!r:.300}")
    numbers = {label: number for number, label in enumerate(found)}
    return [(text, numbers[label]) for text, label in rows], found


def read_column(source: str, column: str) -> list[Any]:
    return list(data.read_file(Path(source), column) if Path(source).is_file() else data.read_hub(source, column))


def label_name(cell: Any) -> str:
    """One spelling for a class: " Positive" is "positive", and 1.0 is "1". A missing label is ""."""
    name = "" if cell is None or cell != cell else str(cell).strip().lower()
    return name.removesuffix(".0") if NUMBER.fullmatch(name) else name


def find_positive(pair: list[str], given: str | None) -> str:
    if given is None and all(map(NUMBER.fullmatch, pair)):
        return max(pair, key=float)
    names = {label_name(given)} if given else {"positive", "pos", "true"}
    if len(matches := names.intersection(pair)) != 1:
        raise Refusal(f"the labels are {pair[0]!r} and {pair[1]!r}: say which is positive with --positive-label")
    return matches.pop()
