"""Released names that we no longer use. A copy of the train.py of commit 964eb72 stands on them."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import data
import model
import reward
from run import reports
from run.loading import load_reference
from run.parallel import choose_hardware, gather, my_share
from run.settings import Settings, settled


class BaseTrainer:
    """All of a trainer but its models and its step."""

    def __init__(self, s: Settings, lm: Any, tokenizer: Any, scorer: Any, prompts: list[data.Tokens]) -> None:
        self.s = settled(s, classifier=isinstance(scorer, reward.Classifier))
        self.device = torch.device(s.device or choose_hardware(None, None)[0])
        self.tokenizer, self.scorer = tokenizer, scorer
        self.stop_at = model.end_tokens(lm, tokenizer) if s.stop_at_eos else []
        self.prompts, self.held_out = data.split_prompts(prompts, tokenizer, held_out=s.eval_prompts)
        self.controls = [data.encode_control(None if s.no_control else task, tokenizer) for task in s.tasks]
        self.longest_query = max(map(len, self.controls)) + max(map(len, prompts))
        model.check_length(lm, query=self.longest_query, response=s.response_tokens)

    def collect(self: Any, episodes: list[data.Episode], generator: torch.Generator, score_every: int) -> Any:
        return self.rollout(episodes, generator, score_every)

    def estimate(self: Any, batch: Any) -> tuple[Tensor, Tensor]:
        return self.advantages(batch, self.rewards(batch, self.kl_coef))

    def reference_lm(self, lm: Any) -> Any:
        return load_reference(self, lm) if self.s.reference else copy.deepcopy(lm)

    def within_cap(self, tasks: Tensor) -> Tensor:
        caps = tasks.new_tensor(self.s.task_tokens or [self.s.response_tokens] * len(self.s.tasks))
        return torch.arange(self.s.response_tokens, device=tasks.device) < caps[tasks, None]

    def episodes(self, step: int) -> list[data.Episode]:
        s = self.s
        sizes = dict(tasks=len(s.tasks), size=s.batch_size, group_size=s.group_size if s.algo == "grpo" else 1)
        return data.draw_batch(self.prompts, seed=s.seed, step=step, **sizes)

    def generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed(random.Random(f"{self.s.seed} {step} torch").getrandbits(63))

    def calibrate(self: Any) -> None:
        queries = data.make_queries(self.episodes(1)[: 2 * self.s.minibatch_size], self.controls).to(self.device)
        noise = torch.rand(len(queries), self.s.response_tokens, generator=self.generator(1)).to(self.device)
        self.policy.calibrate(queries, noise)

    def ask_scorer(self, prompts: list[str], completions: list[str], tasks: list[str]) -> tuple[Tensor, ...]:
        return tuple(x.to(self.device) for x in reward.ask(self.scorer, prompts, completions, tasks))

    measure, describe, evaluate, trace = reports.measure, reports.describe, reports.evaluate, reports.trace


def in_chunks(rollout: Callable[..., Any]) -> Callable[..., Any]:
    """Run a rollout, which draws one number per token, on this process's chunks, and return the whole batch."""

    @functools.wraps(rollout)
    def whole_batch(self: Any, episodes: list[data.Episode], generator: torch.Generator, score_every: Any) -> Any:
        start, chunks = generator.get_state(), []
        for rows in my_share(len(episodes), at_once=4 * self.s.minibatch_size):
            torch.rand(rows.start, self.s.response_tokens, generator=generator.set_state(start))
            chunks.append([rollout(self, episodes[rows], generator, score_every)])
        torch.rand(len(episodes), self.s.response_tokens, generator=generator.set_state(start))
        batches = [batch for (batch,) in gather(chunks)]
        width = max(batch.queries.shape[1] for batch in batches)
        for batch in batches:
            batch.queries = torch.nn.functional.pad(batch.queries, (width - batch.queries.shape[1], 0), value=-1)
        for name, first in vars(batches[0]).items():
            parts = [getattr(batch, name) for batch in batches]
            if isinstance(first, Tensor):
                setattr(batches[0], name, torch.cat([part.to(self.device) for part in parts]))
            elif isinstance(first, list):
                setattr(batches[0], name, sum(parts, []))
        return batches[0]

    return whole_batch
