"""Where a reward comes from: fit a model that gives the chosen response of a pair the higher score.

python examples/reward_model.py --pairs pairs.jsonl --out runs/reward    takes about two minutes on two CPU cores
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[:2]]  # its neighbours, and the stage files
import pair_data
from encoder import head_of, load_encoder
from pair_data import Pair, Text

SPREAD = 2.0  # the scores' deviation. The default KL coefficient suits rewards from about -4 to 4


def bradley_terry_loss(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    """The chance that a judge prefers the chosen response is sigmoid(margin). Maximize its log. Both are (pairs,)."""
    margins = chosen_scores - rejected_scores
    return -nn.functional.logsigmoid(margins).mean()


def text_of(tokenizer: PreTrainedTokenizerBase, prompt: Text, response: Text) -> str:
    """Prompt + response as one plain text, as train.py will give it. The tokenizer adds its own special tokens."""
    return pair_data.without_start(pair_data.plain_text(prompt, response), tokenizer)


def score(network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pairs: list[Pair]) -> Tensor:
    """(2, pairs): the chosen, then the rejected."""
    chosen = [text_of(tokenizer, pair.prompt, pair.chosen) for pair in pairs]
    rejected = [text_of(tokenizer, pair.prompt, pair.rejected) for pair in pairs]
    inputs = tokenizer(chosen + rejected, padding=True, return_tensors="pt").to(network.device)
    return network(**inputs).logits.view(2, len(pairs))


def fit(
    network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pairs: list[Pair], *, lr: float, size: int
) -> None:
    """One pass over the pairs, in their order, with a short warm-up and then linear decay."""
    network.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step, start in enumerate(tqdm(range(0, len(pairs), size), "reward model"), 1):
        share_left = 1 - start / len(pairs)
        optimizer.param_groups[0]["lr"] = lr * min(step / 5, share_left)
        chosen_scores, rejected_scores = score(network, tokenizer, pairs[start : start + size])
        bradley_terry_loss(chosen_scores, rejected_scores).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def rescale(network: nn.Module, scores: Tensor) -> None:
    """The loss sees only differences, so it sets no zero. Give these scores the mean 0 and the deviation SPREAD."""
    head = head_of(network)
    factor = SPREAD / scores.std().clamp(min=1e-3)
    head.weight.data *= factor
    if head.bias is not None:
        head.bias.data = factor * (head.bias - scores.mean())


# The method ends here. The rest is the command line.

import pair_flags

import model
import reward
from run.errors import command_line
from run.files import new_folder
from run.sources import Sources

parser = pair_flags.make_parser(__doc__, out="a new folder, for --reward-model of train.py")
parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased", help="default: %(default)s")


def main(argv: list[str] | None = None) -> None:
    args = parser.parse_args(argv)
    pairs = pair_flags.start(args)
    network, tokenizer = Sources().load("encoder", args.encoder, lambda name: load_encoder(name, ["reward"]))
    network.to(model.best_device())

    def encode(prompt: Text, response: Text) -> list[int]:
        return tokenizer.encode(text_of(tokenizer, prompt, response), verbose=False)

    training, held_out = pair_flags.choose(pairs, encode, tokenizer, limit=reward.length_limit(network, tokenizer))
    with new_folder(args.out) as folder:
        fit(network, tokenizer, pair_data.in_epochs(training, args.epochs), lr=args.lr, size=args.minibatch_size)
        network.requires_grad_(False)
        scores = torch.cat([score(network, tokenizer, [pair]) for pair in held_out], dim=1)  # (2, pairs)
        rescale(network, scores)
        network.config.reward_form = "plain" if isinstance(training[0].prompt, str) else "transcript"
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Reward model: {args.out}")
    pair_flags.show_agreement(*scores)


if __name__ == "__main__":
    with command_line():
        main()
