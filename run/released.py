"""`Trainer.collect` and `Trainer.estimate`, the first release's names, for programs that call or override them."""

from typing import Any

import torch
from torch import Tensor

import data


class ReleasedNames:
    def collect(self: Any, episodes: list[data.Episode], generator: torch.Generator, score_every: int) -> Any:
        """The same as `rollout`."""
        return self._rollout(episodes, generator, score_every)

    def estimate(self: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """`rewards`, then `advantages`."""
        return self._advantages(batch, self.rewards(batch, self.kl_coef))

    def __init_subclass__(cls: Any) -> None:
        """A step calls the new names. Where a subclass overrides an old one, lead the step through it."""
        own = vars(cls)
        if "rollout" in own:
            cls._rollout = own["rollout"]
        elif "collect" in own:
            cls.rollout = lambda self, *args, **keywords: self.collect(*args, **keywords)
        if "advantages" in own:
            cls._advantages = own["advantages"]
        elif "estimate" in own:
            cls.advantages = lambda self, batch, rewards: self.estimate(batch)
