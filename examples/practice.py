"""Two exercises: write `gae` and `policy_loss` here. docs/exercises.md has the formulas.

python examples/practice.py    checks yours against those of ppo.py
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
        inputs = rewards.clone(), values.clone()
        yours = gae(*inputs, lam)
        right, _ = ppo.gae(rewards, values, torch.ones(2, 3), gamma=1.0, lam=lam)
        if differ(yours, right):
            case = f"rewards {rewards.tolist()}, values {values.tolist()} and lam {lam}"
            return f"with {case}, yours gives {yours}, and it should give {right.tolist()}"
        if differ(inputs[0], rewards) or differ(inputs[1], values):
            return "the advantages are right, but it has changed its inputs"
    return None


def check_policy_loss() -> str | None:
    # First each side of the clip on its own. Then tokens that differ, so that a mean taken too early shows.
    cases = [([[ratio]], [[advantage]], 0.2) for ratio in (1.0, 1.1, 1.5, 0.5) for advantage in (2.0, -2.0)]
    mixed = [[1.5, 0.5, 1.1], [0.5, 1.5, 0.9]], [[2.0, 1.0, -3.0], [-1.0, -0.5, 4.0]]
    cases += [(*mixed, 0.2), (*mixed, 0.3)]
    for ratios, advantage_rows, clip in cases:
        advantages = torch.tensor(advantage_rows)
        old_logprobs = -1 - advantages.abs()
        logprobs = (old_logprobs + torch.tensor(ratios).log()).requires_grad_()
        yours = policy_loss(logprobs, old_logprobs, advantages, clip)
        right = ppo.policy_loss(logprobs, old_logprobs, advantages, torch.ones_like(advantages), clip=clip)
        case = f"ratios {ratios}, advantages {advantage_rows} and clip {clip}"
        if differ(yours, right):
            return f"with {case}, yours gives {yours}, and it should give {right:.4f}"
        if not yours.requires_grad or differ(gradient(yours, logprobs), gradient(right, logprobs)):
            return f"with {case} the loss is right, but not its gradient"
    return None


def gradient(loss: Tensor, logprobs: Tensor) -> Tensor:
    return torch.autograd.grad(loss, logprobs)[0]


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
