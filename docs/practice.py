"""Two exercises: write `gae` and `policy_loss` here. exercises.md has the formulas.

python docs/practice.py    checks yours against those of ppo.py
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo


def gae(rewards: Tensor, values: Tensor, lam: float) -> Tensor:
    """The advantages. All tensors are (batch, response), and every token is real."""
    raise NotImplementedError("gae")


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped loss, averaged over all tokens. The three tensors are (batch, response)."""
    raise NotImplementedError("policy_loss")


def check_gae() -> str | None:
    rewards = torch.tensor([[0.0, 0.0, 2.0], [1.0, -1.0, 0.5]])
    values = torch.tensor([[1.0, 0.5, 1.5], [0.0, 2.0, -1.0]])
    for lam in (0.0, 1.0, 0.5):
        yours = gae(rewards.clone(), values.clone(), lam)
        right, _ = ppo.gae(rewards, values, torch.ones(2, 3), gamma=1.0, lam=lam)
        if differ(yours, right):
            return (
                f"rewards {rewards.tolist()}, values {values.tolist()} and lam {lam} give {right.tolist()}, not {yours}"
            )
    return None


def check_policy_loss() -> str | None:
    for ratio in (1.0, 1.1, 1.5, 0.5):
        for advantage in (2.0, -2.0):
            old_logprobs, advantages = torch.full((2, 3), -2.0), torch.full((2, 3), advantage)
            logprobs = (old_logprobs + torch.tensor(ratio).log()).requires_grad_()
            yours = policy_loss(logprobs, old_logprobs, advantages, 0.2)
            right = ppo.policy_loss(logprobs, old_logprobs, advantages, torch.ones(2, 3), clip=0.2)
            if differ(yours, right):
                return f"a ratio of {ratio} and an advantage of {advantage} give a loss of {right:.2f}, not {yours}"
            if not yours.requires_grad or differ(*(torch.autograd.grad(x, logprobs)[0] for x in (yours, right))):
                return f"at a ratio of {ratio} and an advantage of {advantage} the loss is right, but not its gradient"
    return None


def differ(yours: Tensor, right: Tensor) -> bool:
    return not isinstance(yours, Tensor) or yours.shape != right.shape or not torch.allclose(yours, right, atol=1e-5)


if __name__ == "__main__":
    faults = []
    for name, check in {"gae": check_gae, "policy_loss": check_policy_loss}.items():
        try:
            faults.append(check())
        except NotImplementedError:
            faults.append("not written yet")
        print(f"{name}: {faults[-1] or 'right'}")
    sys.exit(any(faults))
