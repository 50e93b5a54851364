"""Print the numbers of the tutorial: one episode of one real batch of plain PPO, through every stage.

python docs/walkthrough.py    takes about a minute; flags of train.py change its settings
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import ppo
import reward
import run
import train

STEP = 6
EVERY = 4
PLAIN_PPO = [
    *("--model", run.DEFAULTS["model"][1], "--reward-model", run.DEFAULTS["reward_model"][1]),
    *("--data", str(ROOT / "prompts.txt"), "--precision", "fp32"),
    *("--preset", "plain", "--response-tokens", "12"),
]


def print_table(tokens: list[str], columns: dict[str, Tensor]) -> None:
    print(f"\n{'token':>16}" + "".join(f"{name:>12}" for name in columns))
    for t, token in enumerate(tokens):
        print(f"{token!a:>16}" + "".join(f"{column[t]:12.2f}" for column in columns.values()))


def main() -> None:
    trainer = train.load(train.parse([*PLAIN_PPO, *sys.argv[1:]]))[0]
    for step in range(1, STEP + 1):
        batch, metrics = trainer.step(step)
    rewards = trainer.rewards(batch, trainer.kl_coef)
    task_rewards = trainer.rewards(batch, kl_coef=0)
    advantages, returns = ppo.gae(rewards, batch.values, batch.mask, gamma=trainer.s.gamma, lam=trainer.s.lam)
    whitened, _ = trainer.advantages(batch, rewards)
    with torch.no_grad():
        new_logprobs, _ = trainer.policy(batch.queries, batch.responses)
    ratios = (new_logprobs - batch.logprobs).exp()
    scores, _ = trainer.score(batch.episodes, batch.tokens, EVERY)
    columns = {
        "logprob": batch.logprobs,
        "reference": batch.ref_logprobs,
        "KL penalty": rewards - task_rewards,
        "reward": rewards,
        "value": batch.values,
        "advantage": advantages,
        "return": returns,
        "whitened": whitened,
        "ratio after": ratios,
        "paid early": task_rewards + reward.early_credit(scores, batch.mask, every=EVERY),
    }

    row = int((scores[:, -1] - scores[:, 0]).argmax())  # the response that gained most over its prompt
    print(f"{run.show(trainer.describe(batch)[row])}\nquery {batch.queries[row].tolist()}")
    print(f"scores every {EVERY} tokens: {[round(x, 2) for x in scores[row].tolist()]}, KL {batch.kl[row]:.2f}")
    tokens = [trainer.tokenizer.decode([token]) for token in batch.tokens[row]]
    print_table(tokens, {name: column[row] for name, column in columns.items()})
    print(f"\nMean ratio after the update: {ratios[whitened > 0].mean():.2f} where the advantage is positive,")
    print(f"and {ratios[whitened < 0].mean():.2f} where it is negative.")
    print({name: round(x, 3) for name, x in metrics.items()})


if __name__ == "__main__":
    with run.command_line():
        main()
