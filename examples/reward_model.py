"""Where a reward comes from: fit a model that gives the chosen response of a pair the higher score.

python examples/reward_model.py --pairs pairs.jsonl --out runs/reward    takes about two minutes on two CPU cores
"""

import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[:2]]  # its neighbours, and the stage files
from pairs import Pair, read_pairs, split
from saving import new_folder

import reward
import run

SPREAD = 2.0  # the scores' deviation. The default KL coefficient suits rewards from about -4 to 4


def bradley_terry_loss(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    """The chance that a judge prefers the chosen response is sigmoid(margin). Maximize its log. Both are (pairs,)."""
    margins = chosen_scores - rejected_scores
    return -nn.functional.logsigmoid(margins).mean()


def score(network: Any, tokenizer: Any, pairs: list[Pair]) -> Tensor:
    """(2, pairs): the chosen, then the rejected. It reads prompt + response as one text, as train.py will give it."""
    texts = [pair.prompt + pair.chosen for pair in pairs] + [pair.prompt + pair.rejected for pair in pairs]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(network.device)
    return network(**inputs).logits.view(2, len(pairs))


def fit(network: Any, tokenizer: Any, pairs: list[Pair], *, lr: float, size: int) -> None:
    """One pass over the pairs, with a short warm-up and then linear decay."""
    network.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step, start in enumerate(tqdm(range(0, len(pairs), size), "reward model"), 1):
        optimizer.param_groups[0]["lr"] = lr * min(step / 5, 1 - start / len(pairs))
        bradley_terry_loss(*score(network, tokenizer, pairs[start : start + size])).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def rescale(network: nn.Module, scores: Tensor) -> None:
    """The loss sees only differences, so it sets no zero. Give these scores the mean 0 and the deviation SPREAD."""
    head = [module for module in network.modules() if isinstance(module, nn.Linear)][-1]
    factor = SPREAD / scores.std().clamp(min=1e-3)
    head.weight.data *= factor
    if head.bias is not None:
        head.bias.data = factor * (head.bias - scores.mean())


def load(name: str) -> tuple[Any, Any]:
    """A pretrained encoder, without dropout, under a new head with one output."""
    auto = transformers.AutoModelForSequenceClassification
    network = auto.from_pretrained(name, num_labels=1, dtype=torch.float32, ignore_mismatched_sizes=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        raise run.Refusal(f"--encoder {name} has no pad token: choose an encoder such as BERT")
    return network.to(run.choose_hardware(None, None)[0]), tokenizer


parser = run.Parser(description=__doc__)
parser.add_argument("--pairs", type=Path, required=True, help="JSON lines with prompt, chosen and rejected")
parser.add_argument("--out", type=Path, required=True, help="a new folder, for --reward-model of train.py")
parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased", help="default: %(default)s")
parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
parser.add_argument("--minibatch-size", type=int, default=16, help="pairs a gradient step; default: %(default)s")
parser.add_argument("--seed", type=int, default=0)


def main(argv: list[str] | None = None) -> None:
    args = parser.parse_args(argv)
    run.Settings(lr=args.lr, minibatch_size=args.minibatch_size, seed=args.seed)  # refuses what train.py would
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    network, tokenizer = run.Sources({}).load("encoder", args.encoder, load)
    limit = reward.length_limit(network, tokenizer)
    training, held_out = split(read_pairs(args.pairs, length=lambda p, r: len(tokenizer.encode(p + r)), limit=limit))

    with new_folder(args.out) as folder:
        fit(network, tokenizer, random.sample(training, len(training)), lr=args.lr, size=args.minibatch_size)
        network.requires_grad_(False)
        scores = torch.cat([score(network, tokenizer, [pair]) for pair in held_out], dim=1)  # (2, pairs)
        rescale(network, scores)
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Reward model: {args.out}")
    print(f"held-out agreement: {(scores[0] > scores[1]).float().mean():.0%} of {len(held_out)} pairs")


if __name__ == "__main__":
    with run.command_line(parser):
        main()
