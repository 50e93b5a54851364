"""Print the numbers of the tutorial: one episode of one real batch, through every stage.

python docs/walkthrough.py [FLAGS]    takes the flags of train.py, and trains for 12 steps
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo
import run
import train

STEP = 12


def main() -> None:
    trainer = train.load(train.parse(sys.argv[1:]))[0]
    s = trainer.s
    trainer.calibrate()
    for step in range(1, STEP + 1):
        batch, figures = trainer.step(step)
    rewards, earned = trainer.rewards(batch, trainer.kl_coef), trainer.rewards(batch, kl_coef=0)
    raw, returns = ppo.gae(rewards, batch.values, batch.mask, gamma=s.gamma, lam=s.lam)
    advantages = trainer.estimate(batch)[0]
    with torch.no_grad():
        ratios = (trainer.policy(batch.queries, batch.responses)[0] - batch.logprobs).exp()
    columns = {
        "logprob": batch.logprobs, "reference": batch.ref_logprobs, "KL penalty": rewards - earned,
        "task reward": earned, "reward": rewards, "value": batch.values, "advantage": raw, "return": returns,
        "whitened": advantages, "ratio after": ratios,
    }  # fmt: skip

    for task in batch.tasks.unique():  # each task's episode with the highest advantage
        row = int(advantages.where(batch.tasks[:, None] == task, 0).amax(1).argmax())
        print(f"\n{run.show(trainer.describe(batch)[row])}\nquery {batch.queries[row].tolist()}")
        print(f"scores {[round(x, 2) for x in batch.scores[row].tolist()]}, KL {batch.kl[row]:.2f}")
        print(f"{'token':>16}" + "".join(f"{name:>12}" for name in columns))
        for t, token in enumerate(batch.tokens[row]):
            print(
                f"{trainer.tokenizer.decode([token])!r:>16}" + "".join(f"{x[row, t]:12.2f}" for x in columns.values())
            )
    print(f"\nMean ratio after the update: {ratios[batch.mask & (advantages > 1)].mean():.2f} where the advantage is")
    print(f"above 1, and {ratios[batch.mask & (advantages < -1)].mean():.2f} where it is below -1.")
    print({name: round(x, 3) for name, x in figures.items()})


if __name__ == "__main__":
    with run.command_line():
        main()
