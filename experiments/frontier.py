"""Reward against KL for PPO, DPO and best-of-n, and a learned reward being gamed.

python experiments/frontier.py --pairs pairs.jsonl --learned runs/reward    draws frontier.png; it trains 7 models
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
import best_of_n
import dpo
from helpers import pair_data, pair_files

import data
import model
import plot
import reward
import train
from run import models
from run.errors import command_line
from run.flags import Parser
from run.refusal import Refusal
from run.sources import Sources

STRENGTHS = (0.5, 0.1)  # PPO's KL coefficient, and DPO's beta
BEST_OF = (1, 2, 4, 8)


class Judge:
    """Measures any policy on the same held-out prompts, with both the classifier and the learned reward."""

    def __init__(self, trainer: train.Trainer, learned: str) -> None:
        self.trainer = trainer
        classifier = trainer.scorer
        assert isinstance(classifier, reward.Classifier)
        as_in_training = models.load_classifier(learned, device=trainer.device, dtype=classifier.model.dtype)
        self.scorers = {"classifier": classifier, "learned": as_in_training}

    def sample(self, policy: model.Policy, samples: int = 1) -> tuple[dict[str, Tensor], list[str]]:
        """Figures of each response, (prompts, samples), and the last sample's texts."""
        t, rounds = self.trainer, []
        for _ in range(samples):
            batch = policy.generate(
                [t.controls[0] + prompt.tokens for prompt in t.held_out], tokens=t.s.response_tokens
            )
            ref_logprobs, _ = t.reference.evaluate(batch)
            texts = data.decode(t.held_out, batch.tokens, t.tokenizer)
            figures = {name: scorer(*texts, ["positive"] * len(t.held_out))[0] for name, scorer in self.scorers.items()}
            rounds.append(figures | {"kl": (batch.logprobs - ref_logprobs).sum(1), "loss": -ref_logprobs.mean(1)})
        columns = {name: torch.stack([figures[name] for figures in rounds], dim=1).cpu() for name in rounds[0]}
        return columns, [f"{prompt}|{response}" for prompt, response in zip(*texts, strict=True)]

    def point(self, label: str, policy: model.Policy) -> tuple[float, float]:
        """KL and the classifier's reward. Prints them, with the sample whose learned reward is the median."""
        x, texts = self.sample(policy)
        typical = texts[x["learned"][:, -1].argsort()[len(texts) // 2]]
        rewards = f"classifier {x['classifier'].mean():+.2f}, learned {x['learned'].mean():+.2f}"
        print(f"{label}: KL {x['kl'].mean():.1f}, {rewards}, perplexity {x['loss'].mean().exp():.0f}, {typical!a}")
        return x["kl"].mean().item(), x["classifier"].mean().item()


def train_ppo(settings: train.Settings) -> model.Policy:
    trainer, _ = train.load(settings)
    for step in range(1, settings.steps + 1):
        trainer.step(step)
    return trainer.policy


def train_dpo(start: train.Trainer, pairs: list[pair_data.Pair], beta: float) -> model.Policy:
    defaults = dpo.parser.parse_args(["--pairs=unused", "--out=unused"])
    lm, _ = models.load_lm(str(start.s.model))
    policy = model.Policy(lm, lora_rank=defaults.lora_rank, critic=False, bf16=start.policy.bf16).to(start.device)
    shuffled = [pairs[i] for i in torch.randperm(len(pairs))]
    dpo.fit(
        policy,
        start.tokenizer,
        shuffled,
        beta=beta,
        supervised_weight=0,  # so that beta alone sets the KL
        lr=dpo.default_lr(defaults.lora_rank),
        size=defaults.minibatch_size,
    )
    return policy


@matplotlib.rc_context(plot.STYLE)
def draw(curves: dict[str, dict[Any, tuple[float, float]]], out: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6))
    panel = figure.subplots()
    for label, points in curves.items():
        (line,) = panel.plot(*zip(*points.values(), strict=True), "o--" if "classifier" in label else "o-", label=label)
        for strength, point in points.items():
            text = f"{strength:g}"
            panel.annotate(text, point, xytext=(4, -11), textcoords="offset points", size=8, color=line.get_color())
    panel.set(xlabel="KL from the original model", ylabel="the classifier's reward, held out")
    panel.legend(loc="lower right")
    figure.savefig(out)


parser = Parser(description=__doc__)
parser.add_argument("--pairs", type=Path, required=True, help="from examples/pairs.py")
parser.add_argument("--learned", required=True, help="the reward model that examples/reward_model.py fitted to them")
parser.add_argument("--out", type=Path, default="frontier.png", help="default: %(default)s")
for name in ("--model", "--reward-model", "--data"):
    parser.add_argument(name, help="as in train.py")
parser.add_argument("--steps", type=int, default=28, help="of PPO; default: %(default)s")
parser.add_argument("--seed", type=int, default=0)


def main() -> None:
    args = parser.parse_args()
    if args.out.suffix != ".png" or not args.out.parent.is_dir():
        raise Refusal(f"--out {args.out} must be a .png in a folder that exists")
    asked = train.Settings(preset="plain", model=args.model, reward_model=args.reward_model, data=args.data)
    start, _ = train.load(replace(asked, steps=args.steps, seed=args.seed))
    judge = Sources().load("learned", args.learned, lambda name: Judge(start, name))
    pairs = [pair for pair in pair_data.split(pair_files.read(str(args.pairs)))[0] if not pair.fault]
    curves: dict[str, dict[Any, tuple[float, float]]] = {}

    untrained, _ = judge.sample(start.reference, max(BEST_OF))
    print(f"untrained: perplexity {untrained['loss'].mean().exp():.0f}, learned {untrained['learned'].mean():+.2f}")
    for name, words in {"classifier": "the classifier", "learned": "the learned reward"}.items():
        best = {n: best_of_n.hit_rate(untrained[name], untrained["classifier"], n) for n in BEST_OF}
        curves[f"best of n by {words}"] = {n: (best_of_n.kl_bound(n), mean) for n, mean in best.items()}
        print(f"best of n by {words}:", *(f"{n}: {mean:+.2f}" for n, mean in best.items()))

    for words, scorer in {"the classifier": start.s.reward_model, "the learned reward": args.learned}.items():
        curve = curves[f"PPO on {words}"] = {}
        for kl_coef in STRENGTHS:
            settings = replace(start.s, reward_scale=None, reward_model=scorer, kl_coef=kl_coef, decay_share=0.5)
            curve[kl_coef] = judge.point(f"PPO on {words}, {kl_coef}", train_ppo(settings))

    curve = curves["DPO"] = {}
    for beta in STRENGTHS:
        curve[beta] = judge.point(f"DPO, {beta}", train_dpo(start, pairs, beta))
    draw(curves, args.out)

    trainer, _ = train.load(replace(start.s, reward_scale=None, reward_model=args.learned, kl_coef=0))
    for step in range(1, args.steps + 1):
        trainer.step(step)
        if step in (4, 8, 16, args.steps):
            judge.point(f"no KL penalty, step {step}", trainer.policy)


if __name__ == "__main__":
    with command_line():
        main()
