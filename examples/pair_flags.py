"""The command line that reward_model.py and dpo.py share: their flags, and which pairs they train on."""

import argparse
import collections
import random
from collections.abc import Callable
from pathlib import Path

import pair_data
import torch
from pair_data import Pair, Text
from transformers import PreTrainedTokenizerBase

import data
from run.errors import Refusal
from run.flags import Parser, converter
from run.settings import Settings, check_setting
from run.sources import Sources

Encode = Callable[[Text, Text], data.Tokens]  # a prompt and a response -> all that the model reads of them


def make_parser(description: str | None, *, out: str) -> Parser:
    default = "default: %(default)s"
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", required=True, help="a file or hub data set, with the columns chosen and rejected")
    parser.add_argument("--out", type=Path, required=True, help=out)
    parser.add_argument(
        "--prompt-column",
        type=converter(tuple[str, ...]),
        default=(),
        help="the prompt's column, or several to join, with commas; default: prompt, or else the shared beginning",
    )
    parser.add_argument("--chat", action="store_true", help="turn plain strings into a user's and an assistant's turn")
    parser.add_argument("--max-pairs", type=int, help="use a random sample of this many pairs; default: all")
    parser.add_argument("--epochs", type=int, default=1, help=f"passes over the pairs; {default}")
    parser.add_argument("--lr", type=float, default=5e-5, help=f"learning rate; {default}")
    parser.add_argument("--minibatch-size", type=int, default=16, help=f"pairs per gradient step; {default}")
    parser.add_argument("--seed", type=int, default=0, help=f"seed of every random draw; {default}")
    return parser


def start(args: argparse.Namespace) -> list[Pair]:
    """Check the flags, seed every draw, and read the pairs, all before a model takes its time to load."""
    Settings(lr=args.lr, minibatch_size=args.minibatch_size, seed=args.seed)  # refuses what train.py would
    check_setting("epochs", args.epochs, {"least": 1})
    check_setting("max_pairs", args.max_pairs, {"least": 2})
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    pairs = Sources().load("pairs", args.pairs, lambda x: pair_data.read(x, args.prompt_column, chat=args.chat))
    if args.max_pairs and args.max_pairs < len(pairs):
        return random.sample(pairs, args.max_pairs)
    return pairs


def choose(
    pairs: list[Pair], encode: Encode, tokenizer: PreTrainedTokenizerBase, *, limit: int
) -> tuple[list[Pair], list[Pair]]:
    """The training and held-out pairs. Prints what was skipped and why, and one pair as the model will see it."""
    too_long = f"too long for the model's {limit} tokens"
    usable, skipped = [], collections.Counter[str]()
    for pair in pairs:
        if not pair.prompt:
            skipped["without a prompt or a response"] += 1
            continue
        chosen, rejected = encode(pair.prompt, pair.chosen), encode(pair.prompt, pair.rejected)
        if max(len(chosen), len(rejected)) > limit:
            skipped[too_long] += 1
        elif chosen == rejected:
            skipped["with sides that tokenize alike"] += 1
        else:
            usable.append(pair)

    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    summary = f"{skipped.total():,} of {len(pairs):,} pairs skipped" + (f" ({reasons})" if reasons else "")
    if not usable or skipped[too_long] > len(pairs) / 2:
        raise Refusal(f"too little of --pairs is left to train on: {summary}")
    training, held_out = pair_data.split(usable)
    print(f"{summary}. Training on {len(training):,}, and holding out {len(held_out):,}.")
    print("One pair, as the model will see it:")
    for side in ("chosen", "rejected"):
        tokens = encode(training[0].prompt, getattr(training[0], side))
        print(f"{side:>10}  {tokenizer.decode(tokens)!r}")
    return training, held_out


def show_agreement(chosen_scores: torch.Tensor, rejected_scores: torch.Tensor) -> None:
    agreement = (chosen_scores > rejected_scores).float().mean()
    print(f"held-out agreement: {agreement:.0%} of {len(chosen_scores)} pairs")
