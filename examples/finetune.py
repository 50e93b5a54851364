"""The stage before PPO: from labelled texts, make a language model that writes such texts, and a classifier.

python examples/finetune.py --out runs/imdb    writes runs/imdb/lm and runs/imdb/classifier
"""

import argparse
import math
import random
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the stage files are
import data
import model
import ppo
import run
from run.labels import Example, read_labelled

BATCH_SIZE, WARMUP_STEPS, HELD_OUT = 16, 8, 500
OPENING_TOKENS = 40  # PPO only ever asks for the beginning of a text
SHORT = 700  # characters. A short text is cheap, and holds its verdict in few words
# What lvwerra/distilbert-imdb says, according to TRL's gpt2-sentiment-control notebook. The rewards assume this scale.
ANCHORS = {"this movie was really bad!!": -2.7266, "this movie was really good!!": 2.5570}


def fit(network: nn.Module, loss_of: Callable[[Any], Tensor], batches: list[Any], *, lr: float, name: str) -> None:
    """A step of AdamW for each batch, with linear warm-up and decay."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for step, batch in enumerate(tqdm(batches, name)):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / WARMUP_STEPS, 1 - step / len(batches))
        loss_of(batch).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def tune_lm(policy: model.Policy, tokenizer: Any, examples: list[Example], steps: int) -> None:
    """Next-token prediction on the openings of the texts. It sees no labels and no controls."""

    def loss_of(batch: list[Example]) -> Tensor:
        openings = list(data.make_prompts([text for text, _ in batch], tokenizer, tokens=OPENING_TOKENS))
        padded = [ids + [-1] * (OPENING_TOKENS - len(ids)) for ids in openings]
        tokens = torch.tensor(padded, device=policy.mean.device)
        logprobs, _ = policy(tokens[:, :1], tokens[:, 1:].clamp(min=0))
        return -ppo.masked_mean(logprobs, tokens[:, 1:] >= 0)

    @torch.no_grad()
    def perplexity() -> float:
        losses = [loss_of(batch) for batch in in_batches(held_out[:200])]
        return torch.stack(losses).mean().exp().item()

    training, held_out = split(examples)
    before = perplexity()
    fit(policy.lm, loss_of, in_batches(draw(training, steps)), lr=1.5e-4, name="language model")
    print(f"held-out perplexity: {before:.1f} -> {perplexity():.1f}")


def tune_classifier(classifier: Any, tokenizer: Any, examples: list[Example], steps: int, *, bf16: bool) -> None:
    """Cross-entropy on whole short texts."""

    def logits_of(batch: list[Example]) -> tuple[Tensor, Tensor]:
        texts, labels = zip(*batch, strict=True)
        inputs = tokenizer(list(texts), padding=True, truncation=True, max_length=256, return_tensors="pt")
        with torch.autocast(classifier.device.type, torch.bfloat16, enabled=bf16):
            logits = classifier(**inputs.to(classifier.device)).logits
        return logits.float(), torch.tensor(labels, device=classifier.device)

    def by_length(rows: list[Example]) -> list[list[Example]]:
        """Batches of texts of like length, which need little padding, in random order."""
        batches = in_batches(sorted(rows, key=lambda row: len(row[0])))
        return random.sample(batches, len(batches))

    short = [example for example in examples if len(example[0]) < SHORT]
    enough = len(short) >= steps * BATCH_SIZE + HELD_OUT and {y for _, y in short} == {y for _, y in examples}
    training, held_out = split(short if enough else examples)
    for module in classifier.modules():
        if isinstance(module, nn.Embedding):
            module.requires_grad_(False)
    batches = by_length(draw(training, steps))
    fit(classifier.train(), lambda x: nn.functional.cross_entropy(*logits_of(x)), batches, lr=5e-5, name="classifier")

    classifier.eval().requires_grad_(False)
    right = sum((logits.argmax(1) == labels).sum().item() for logits, labels in map(logits_of, by_length(held_out)))
    print(f"held-out accuracy: {right / len(held_out):.1%} of {len(held_out)} {'short ' * enough}texts")


def rescale(classifier: Any, tokenizer: Any) -> None:
    """Stretch and shift both logits alike, so that the anchors get their scores. No verdict changes."""
    inputs = tokenizer(list(ANCHORS), padding=True, return_tensors="pt").to(classifier.device)
    bad, good = classifier(**inputs).logits[:, 1].tolist()
    low, high = ANCHORS.values()
    head = [module for module in classifier.modules() if isinstance(module, nn.Linear)][-1]
    if good <= bad or head.bias is None:
        print("The head is not rescaled: it has no bias, or doesn't rank a good review above a bad one.")
        return
    factor = (high - low) / (good - bad)
    shift = low - factor * bad
    head.weight.data *= factor
    head.bias.data = factor * head.bias + shift
    print(f"head rescaled: times {factor:.2f}, then {shift:+.2f}")


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples, the same for every seed. No text is on both sides."""
    distinct = list(dict(examples).items())
    random.Random(0).shuffle(distinct)
    count = min(HELD_OUT, math.ceil(len(distinct) / 5))
    return distinct[count:], distinct[:count]


def draw(examples: list[Example], steps: int) -> list[Example]:
    """Enough examples for so many steps, repeating none more than it must."""
    count = steps * BATCH_SIZE
    return random.sample(examples * math.ceil(count / len(examples)), count)


def in_batches(rows: list[Example]) -> list[list[Example]]:
    return [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]


def parse() -> argparse.Namespace:
    parser = run.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = "default: %(default)s"
    parser.add_argument("--data", default="stanfordnlp/imdb", help=f"has the columns text and label; {default}")
    parser.add_argument("--out", type=Path, required=True, help="gets the folders lm and classifier")
    parser.add_argument("--model", default="openai-community/gpt2", help=default)
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased", help=default)
    parser.add_argument("--lm-steps", type=int, default=80, help=default)
    parser.add_argument("--classifier-steps", type=int, default=120, help=default)
    parser.add_argument("--positive-label", help="which of two labels is positive, if their names don't say")
    parser.add_argument("--no-rescale", action="store_true", help="leave the classifier's head as it was trained")
    parser.add_argument("--seed", type=int, default=0, help=default)
    args = parser.parse_args()
    for name in ("lm_steps", "classifier_steps"):
        run.check_setting(name, getattr(args, name), {"least": 1})
    run.check_setting("seed", args.seed, {"least": 0, "most": 2**63 - 1})
    if args.out.is_file() or any(args.out.glob("*")):
        raise run.Refusal(f"--out {args.out} is taken: choose a new or empty folder")
    return args


def load_encoder(name: str, classes: list[str]) -> tuple[Any, Any]:
    """A pretrained encoder under a new head."""
    labels: Any = dict(id2label=dict(enumerate(classes)), label2id={label: i for i, label in enumerate(classes)})
    auto = transformers.AutoModelForSequenceClassification
    classifier = auto.from_pretrained(name, dtype=torch.float32, ignore_mismatched_sizes=True, **labels)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        raise run.Refusal(f"--encoder {name} has no pad token: choose an encoder such as BERT")
    return classifier, tokenizer


def main() -> None:
    args = parse()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    device, precision = run.choose_hardware(None, None)
    load = run.Sources({}).load
    examples, classes = load("data", args.data, lambda source: read_labelled(source, args.positive_label))
    lm, tokenizer = load("model", args.model, model.load_lm)
    classifier, its_tokenizer = load("encoder", args.encoder, lambda name: load_encoder(name, classes))
    args.out.mkdir(parents=True, exist_ok=True)

    policy = model.Policy(lm, tasks=1, bf16=precision == "bf16").to(device)
    tune_lm(policy, tokenizer, examples, args.lm_steps)
    policy.export(args.out / "lm", tokenizer, tokens=OPENING_TOKENS, stop_at=model.end_tokens(lm, tokenizer))

    tune_classifier(classifier.to(device), its_tokenizer, examples, args.classifier_steps, bf16=precision == "bf16")
    if len(classes) == 2 and not args.no_rescale:
        rescale(classifier, its_tokenizer)
    classifier.save_pretrained(args.out / "classifier")
    its_tokenizer.save_pretrained(args.out / "classifier")

    flags = ["--model", args.out / "lm", "--reward-model", args.out / "classifier", "--data", args.data]
    tasks = ["--tasks", ",".join(classes)] if len(classes) > 2 else []
    print("Next: python train.py", shlex.join(map(str, flags + tasks)))


if __name__ == "__main__":
    with run.command_line():
        main()
