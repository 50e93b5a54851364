"""Preference pairs: the best and the worst of three responses, ranked by the sentiment classifier in place of a person.

python examples/pairs.py --out pairs.jsonl    writes 1,000 model-labelled pairs, in about four minutes on two CPU cores
"""

import hashlib
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the stage files are
import data
import run
import train

SAMPLES = 3  # to each prompt. Two are often so alike that their order is luck


class Pair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


def make_pairs(trainer: train.Trainer, count: int) -> list[Pair]:
    """The prompts are training ones, so that a later run's held-out prompts are in no pair."""
    prompts = random.sample(trainer.prompts, count, counts=[count // len(trainer.prompts) + 1] * len(trainer.prompts))
    pairs = []
    for start in tqdm(range(0, count, 50), "pairs"):
        copies = [prompt for prompt in prompts[start : start + 50] for _ in range(SAMPLES)]
        batch = trainer.reference.generate([trainer.controls[0] + x for x in copies], tokens=trainer.s.response_tokens)
        heads, responses = data.decode(copies, batch.responses.tolist(), trainer.tokenizer)
        scores = trainer.ask_scorer(heads, responses, ["positive"] * len(copies))[0].tolist()
        for first in range(0, len(copies), SAMPLES):
            worst, *_, best = sorted(range(first, first + SAMPLES), key=lambda row: scores[row])
            if scores[best] > scores[worst] and heads[best] == heads[worst]:
                pairs.append(Pair(heads[best], responses[best], responses[worst]))
    return pairs


def read_pairs(path: Path, *, length: Callable[[str, str], int], limit: int) -> list[Pair]:
    """Every pair of a file. `length` counts the tokens of a prompt with one response."""
    pairs = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                pairs.append(pair := to_pair(json.loads(text)))
                if max(length(pair.prompt[: 32 * limit], response[: 32 * limit]) for response in pair[1:]) > limit:
                    raise ValueError(f"the pair is too long: the model reads {limit} tokens of prompt and response")
        except (UnicodeError, json.JSONDecodeError):
            raise run.Refusal(f"{path}, line {number}: expected one JSON object a line, in UTF-8") from None
        except ValueError as error:
            raise run.Refusal(f"{path}, line {number}: {error}") from None
    return pairs


def to_pair(row: object) -> Pair:
    for key in Pair._fields:
        if not isinstance(row, dict) or key not in row:
            raise ValueError(f"the key {key!r} is missing")
        if isinstance(row[key], list):
            raise ValueError(f"{key!r} is a list: turn chat messages into a plain string, with apply_chat_template")
        if not isinstance(row[key], str):
            raise ValueError(f"{key!r} is not a string")
        row[key].encode()  # JSON can hold half a character, which no tokenizer reads
    return Pair(*(row[key] for key in Pair._fields))  # type: ignore[index]


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Training and held-out pairs. An eighth of the prompts, at most 200, are held out, with all of their pairs."""
    prompts = sorted({pair.prompt.strip() for pair in pairs}, key=lambda text: hashlib.sha256(text.encode()).digest())
    if len(prompts) < 2:
        raise run.Refusal("--pairs needs at least 2 distinct prompts, to hold one out")
    held = set(prompts[: min(len(prompts) // 8 + 1, 200)])
    training = [pair for pair in pairs if pair.prompt.strip() not in held]
    return training, [pair for pair in pairs if pair.prompt.strip() in held]


parser = run.Parser(description=__doc__)
parser.add_argument("--out", type=Path, required=True, help="a new file of JSON lines")
parser.add_argument("--count", type=int, default=1000, help="pairs to sample; ties are dropped; default: %(default)s")
for name in ("--model", "--reward-model", "--positive-label", "--data"):
    parser.add_argument(name, help="as in train.py")
parser.add_argument("--text-column", default="text", help="as in train.py")
parser.add_argument("--seed", type=int, default=0)


def main(argv: list[str] | None = None) -> None:
    settings = vars(parser.parse_args(argv))
    out, count = settings.pop("out"), settings.pop("count")
    run.check_setting("count", count, {"least": 1})
    if out.exists() or not out.parent.is_dir():
        raise run.Refusal(f"--out {out} must be a new file, in a folder that exists")
    trainer, _ = train.load(train.Settings(preset="plain", **settings))
    random.seed(trainer.s.seed)
    with run.replacing(out) as file:
        pairs = make_pairs(trainer, count)
        file.writelines(f"{json.dumps(pair._asdict())}\n".encode() for pair in pairs)
    print(f"{len(pairs):,} model-labelled pairs in {out}")


if __name__ == "__main__":
    with run.command_line(parser):
        main()
