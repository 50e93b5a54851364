"""Preference pairs: the best and the worst of three responses, ranked by the sentiment classifier in place of a person.

python examples/pairs.py --out pairs.jsonl    writes 1,000 model-labelled pairs, in a few minutes on two CPU cores
"""

import json
import random
import sys
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the stage files are
from helpers.pair_data import Pair
from helpers.pair_files import lacks_space

import data
import train
from run.errors import command_line
from run.files import new_file
from run.flags import Parser
from run.refusal import Refusal
from run.settings import check_setting

SAMPLES = 3  # to each prompt. Two are often so alike that their order is luck


def make_pairs(trainer: train.Trainer, count: int) -> list[Pair]:
    """The prompts are training ones, so that a later run's held-out prompts are in no pair."""
    prompts = random.sample(trainer.prompts, count, counts=[count // len(trainer.prompts) + 1] * len(trainer.prompts))
    pairs = []
    for start in tqdm(range(0, count, 50), "pairs"):
        copies = [prompt for prompt in prompts[start : start + 50] for _ in range(SAMPLES)]
        batch = trainer.reference.generate(
            [trainer.controls[0] + x.tokens for x in copies], tokens=trainer.s.response_tokens
        )
        heads, responses = data.decode(copies, batch.tokens, trainer.tokenizer)
        scores = trainer.scorer(heads, responses, ["positive"] * len(copies), [])[0].tolist()
        for first in range(0, len(copies), SAMPLES):
            worst, *_, best = sorted(range(first, first + SAMPLES), key=lambda row: scores[row])
            head, chosen, rejected = str(heads[best]), responses[best], responses[worst]
            within_a_word = heads[worst] != head or lacks_space(head, chosen, rejected)  # a reader would add a space
            if scores[best] > scores[worst] and not within_a_word:
                pairs.append(Pair(head, chosen, rejected))
    return pairs


parser = Parser(description=__doc__)
parser.add_argument("--out", type=Path, required=True, help="a new .jsonl file")
parser.add_argument("--count", type=int, default=1000, help="pairs to sample; ties are dropped; default: %(default)s")
for name in ("--model", "--reward-model", "--positive-label", "--data", "--text-column"):
    parser.add_argument(name, help="as in train.py")
parser.add_argument("--seed", type=int, default=0, help="seed of every random draw; default: %(default)s")


def main(argv: list[str] | None = None) -> None:
    settings = vars(parser.parse_args(argv))
    out, count = settings.pop("out"), settings.pop("count")
    check_setting("count", count, {"least": 1})
    if out.suffix != ".jsonl":
        raise Refusal(f"--out {out} must end in .jsonl")
    with new_file(out) as file:
        trainer, _ = train.load(train.Settings(preset="plain", **settings))
        random.seed(trainer.s.seed)
        pairs = make_pairs(trainer, count)
        for pair in pairs:
            row = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
            file.write(f"{json.dumps(row)}\n".encode())
    print(f"{len(pairs):,} model-labelled pairs in {out}")


if __name__ == "__main__":
    with command_line():
        main()
