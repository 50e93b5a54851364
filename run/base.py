"""What a trainer has beside PPO: its prompts, its random draws, and ways to measure it."""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import data
import model
import reward
from run import evaluation, metrics, scorers
from run.errors import Refusal
from run.parallel import choose_hardware
from run.released import ReleasedNames
from run.settings import Settings, resolve_early_credit
from run.sources import Sources


class BaseTrainer(ReleasedNames):
    policy: model.Policy
    kl_coef: float

    def __init__(
        self, s: Settings, lm: Any, tokenizer: Any, scorer: Callable[..., Any], prompts: list[data.Tokens]
    ) -> None:
        self.device = torch.device(s.device) if s.device else choose_hardware(None, None)[0]
        self.s = resolve_early_credit(s, classifier=isinstance(scorer, reward.Classifier))
        self.tokenizer = tokenizer
        self.scorer = scorer
        self.prompts, self.held_out = data.split_prompts(prompts, tokenizer, held_out=s.eval_prompts)
        self.controls = [data.encode_control(None if s.no_control else task, tokenizer) for task in s.tasks]
        self.stop_at = model.end_tokens(lm, tokenizer) if s.stop_at_eos else []
        self.longest_query = max(map(len, self.controls)) + max(map(len, prompts))
        model.check_length(lm, query=self.longest_query, response=s.response_tokens)

    def reference_lm(self, lm: Any) -> Any:
        """The model that KL is measured from. It scores the policy's token ids, so they must mean the same to it."""
        if not self.s.reference:
            return copy.deepcopy(lm)
        other, its_tokenizer = Sources({}).load("reference", self.s.reference, model.load_lm)
        ours, theirs = (len(x.get_output_embeddings().weight) for x in (lm, other))
        if its_tokenizer.get_vocab() != self.tokenizer.get_vocab() or theirs < ours:
            raise Refusal(f"--reference {self.s.reference} has another vocabulary than --model")
        model.check_length(other, query=self.longest_query, response=self.s.response_tokens)
        return other

    def within_cap(self, tasks: Tensor) -> Tensor:
        """True on the tokens that --task-tokens allows, (batch, response). `tasks` is (batch,) task numbers."""
        s = self.s
        caps = tasks.new_tensor(s.task_tokens or [s.response_tokens] * len(s.tasks))
        return torch.arange(s.response_tokens, device=tasks.device) < caps[tasks, None]

    def episodes(self, step: int) -> list[data.Episode]:
        s = self.s
        group_size = s.group_size if s.algo == "grpo" else 1
        return data.draw_batch(
            self.prompts, tasks=len(s.tasks), size=s.batch_size, group_size=group_size, seed=s.seed, step=step
        )

    def generator(self, step: int) -> torch.Generator:
        """Every draw derives from (seed, step), so a checkpoint needs no random state."""
        return torch.Generator().manual_seed(random.Random(f"{self.s.seed} {step} torch").getrandbits(63))

    def calibrate(self) -> None:
        """Standardize the heads' input on the first batch. Every process uses the same episodes."""
        queries = data.make_queries(self.episodes(1)[: 2 * self.s.minibatch_size], self.controls).to(self.device)
        noise = torch.rand(len(queries), self.s.response_tokens, generator=self.generator(1)).to(self.device)
        self.policy.calibrate(queries, noise)

    def ask_scorer(self, prompts: list[str], completions: list[str], tasks: list[str]) -> tuple[Tensor, Tensor]:
        rewards, hits = scorers.ask(self.scorer, prompts, completions, tasks)
        return rewards.to(self.device), hits.to(self.device)

    measure = metrics.measure
    describe = evaluation.describe
    evaluate = evaluation.evaluate
    trace = evaluation.trace
