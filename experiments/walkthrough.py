"""Print the numbers of the tutorial: run examples/minimal.py, and look inside it.

python experiments/walkthrough.py                            follows one episode, and measures the value head
python experiments/walkthrough.py --set EPOCHS=4 CLIP=inf    does so with other constants
"""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

SOURCE = (Path(__file__).resolve().parent.parent / "examples/minimal.py").read_text(encoding="utf-8")
STEP = 9  # the one whose episode is followed
EVERY = 4  # tokens between the scores of that episode's prefixes


def edited(source: str, seed: int, constants: list[str]) -> str:
    source = source.replace("torch.manual_seed(0)", f"torch.manual_seed({seed})")
    for constant in constants:
        name, _, value = constant.partition("=")
        if not re.search(rf"^{re.escape(name)} = \d", source, re.M) or not re.fullmatch(r"\d+(\.\d+)?|inf", value):
            raise SystemExit(f"error: --set takes a number for a constant of minimal.py, as in LAM=0, not {constant}")
        source = re.sub(rf"^{name} = .*", f"{name} = {value.replace('inf', 'torch.inf')}", source, flags=re.M)
    return source


def run_page(source: str) -> list[SimpleNamespace]:
    """Run the page. Returns its variables as they were at the end of each step, when it printed that step's line."""
    steps = []

    def print_and_look(line: str) -> None:
        print(line)
        if line.startswith("step"):
            page = SimpleNamespace(**names)
            with torch.no_grad():
                new_logprobs, _ = page.evaluate(page.policy, page.tokens)
            page.ratios_after = (new_logprobs - page.old_logprobs).exp()
            steps.append(page)

    names: dict[str, Any] = {"print": print_and_look}
    exec(source, names)
    return steps


def is_gloomy(page: SimpleNamespace, tokens: Tensor) -> Tensor:
    """Whether each episode opens with one of the first half of the verdicts, (batch,)."""
    gloomy = page.verdicts[: len(page.verdicts) // 2]
    words = page.tokenizer.batch_decode(tokens[:, -page.TOKENS - 1, None])
    return tokens.new_tensor([word.strip() in gloomy for word in words]).bool()


@torch.no_grad()
def show_episode(page: SimpleNamespace) -> None:
    """The best episode among those with a gloomy opening, through every stage."""
    row = int(page.task_rewards.where(is_gloomy(page, page.tokens), -torch.inf).argmax())
    columns = {
        "logprob": page.old_logprobs,
        "reference": page.ref_logprobs,
        "reward": page.rewards,
        "value": page.old_values,
        "advantage": page.returns - page.old_values,
        "return": page.returns,
        "whitened": page.advantages,
        "ratio after": page.ratios_after,
    }
    print(f"\n{'token':>16}" + "".join(f"{name:>12}" for name in columns))
    for t, token in enumerate(page.tokens[row, -page.TOKENS :]):
        print(f"{page.tokenizer.decode(token)!a:>16}" + "".join(f"{x[row, t]:12.2f}" for x in columns.values()))

    length = page.tokens.shape[1]
    ends = range(length - page.TOKENS, length + 1, EVERY)
    scores = [round(page.score(page.tokens[None, row, :end]).item(), 2) for end in ends]
    good, bad = page.ratios_after[page.advantages > 0], page.ratios_after[page.advantages < 0]
    print(f"\nStep {page.step}: {page.tokenizer.decode(page.tokens[row])!a}")
    print(f"Scores every {EVERY} tokens: {scores}")
    print(f"Mean ratio after the update: {good.mean():.2f} where the advantage is positive, else {bad.mean():.2f}.")
    print(f"The last minibatch's loss: {page.loss:.3f}, of which the value loss is {page.value_loss:.3f}.")


def show_value_head(steps: list[SimpleNamespace]) -> None:
    """What the value head expected in these steps, each time before it had seen the batch."""
    page = steps[0]
    tokens = torch.cat([step.tokens for step in steps])
    values = torch.cat([step.old_values for step in steps])
    still_to_come = torch.cat([step.rewards.flip(1).cumsum(1).flip(1) for step in steps])
    advantages = torch.cat([step.advantages for step in steps])
    explained = torch.stack([step.explained for step in steps]).mean()
    print(f"\nIn steps {page.step} to {steps[-1].step}, the value head explains {explained:.0%}.")
    print(f"Mean advantage: first four tokens {advantages[:, :4].mean():+.2f}, last {advantages[:, -4:].mean():+.2f}.")

    gloomy = is_gloomy(page, tokens)
    for kind, rows in {"gloomy": gloomy, "glowing": ~gloomy}.items():
        print(f"After a {kind} opening: V {values[rows, 0].mean():+.2f}, came {still_to_come[rows, 0].mean():+.2f}.")

    # The first "but" after a gloomy opening. V at its position is from before it was chosen, and the next from after.
    is_but = tokens[:, -page.TOKENS : -1] == page.tokenizer.encode(" but", add_special_tokens=False)[0]
    first_but = is_but & (is_but.cumsum(1) == 1) & gloomy[:, None]
    before, after = values[:, :-1][first_but].mean(), values[:, 1:][first_but].mean()
    came = still_to_come[:, 1:][first_but].mean()
    print(f"At {first_but.sum()} gloomy episodes' first 'but': V {before:+.2f} -> {after:+.2f}, came {came:+.2f}.")
    without = gloomy & ~is_but.any(1)
    print(f"In the {without.sum()} without one: came {still_to_come[without, 0].mean():+.2f}.")


@torch.no_grad()
def show_result(steps: list[SimpleNamespace]) -> None:
    """How far a batch moved the policy, and where the run ended."""
    page = steps[-1]
    ratios = torch.cat([step.ratios_after for step in steps])
    outside = ((ratios - 1).abs() > 0.2).float().mean()
    moved = ratios.log().abs().mean()
    print(f"\nAfter a batch, {outside:.0%} of its ratios are outside 0.8 to 1.2.", end=" ")
    print(f"Their mean |log| is {moved:.2f}, and the largest is {ratios.max():.0f}.")

    tokens = page.sample(page.held_out)
    reward = page.score(tokens).mean()
    logprobs, _ = page.evaluate(page.policy, tokens)
    ref_logprobs, _ = page.evaluate(page.reference, tokens)
    kl = (logprobs - ref_logprobs).sum(1).mean()
    print(f"Held out: reward {reward:+.2f}, KL {kl:.1f}, objective {reward - page.KL_COEF * kl:+.2f}. For example:")
    for row in tokens[::17]:
        print(f"  {page.tokenizer.decode(row)!a}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="constants of minimal.py")
    args = parser.parse_args()
    steps = run_page(edited(SOURCE, args.seed, args.set))
    if steps:
        show_episode(steps[:STEP][-1])
        show_value_head(steps[len(steps) // 2 :])
        show_result(steps)


if __name__ == "__main__":
    main()
