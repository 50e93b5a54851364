"""From settings to the parts of a trainer: each one found, loaded and vetted."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import data
import reward
from run import device, models, parallel, user_reward, vet
from run.config import fingerprint, read_config
from run.defaults import Settled, settle
from run.prompts import RULES, read_prompts, split, through_template
from run.refusal import Refusal
from run.settings import Settings, reward_name
from run.sources import Sources

if TYPE_CHECKING:
    from train import Trainer


@dataclass
class Parts:
    s: Settled
    lm: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    reference_lm: PreTrainedModel | None  # that of --reference
    scorer: reward.Scorer
    prompts: list[data.Prompt]
    held_out: list[data.Prompt]
    probe_logprobs: Tensor  # what the model gave before any of our code changed it
    record: dict[str, Any]  # what config.json holds beside the settings


def find_parts(given: Settings) -> Parts:
    name = device.start(given.device)
    given = replace(given, device=name, precision=given.precision or ("bf16" if device.has_bf16(name) else "fp32"))

    sources = Sources()
    scorer = load_scorer(given, sources)
    lm, tokenizer = sources.load("model", given.model, models.load_lm)
    outputs = len(scorer.labels) if isinstance(scorer, reward.Classifier) else 1
    s = settle(given, outputs=outputs, chat_model=bool(tokenizer.chat_template))
    rules = read_config(Path(s.resume))["prompt_rules"] if s.resume else RULES
    prompts = load_prompts(s, sources, tokenizer, scorer)

    weights = {"model": fingerprint(lm)}  # so that a resumed run can tell whether it still has its models
    if isinstance(scorer, reward.Classifier):
        check_classifier(scorer, s, prompts, sources.names["reward_model"])
        s = replace(s, reward_form=scorer.form)
        weights["reward_model"] = fingerprint(scorer.model)
    reference_lm = load_reference(s.reference, sources, lm, tokenizer) if s.reference else None
    if reference_lm:
        weights["reference"] = fingerprint(reference_lm.base_model)
    check_tokens(s, [lm, reference_lm or lm], tokenizer, prompts)

    record = {
        "own_task": outputs == 1,
        "prompt_rules": rules,
        "replacements": sources.replacements,
        "weights_sha256": weights,
        "prompts_sha256": hashlib.sha256(repr([prompt.tokens for prompt in prompts]).encode()).hexdigest(),
    }
    training, held_out = split(prompts, s.eval_prompts, rules)
    probe_logprobs = vet.plain_logprobs(lm, tokenizer)
    s = replace(s, **sources.names)
    return Parts(s, lm, tokenizer, reference_lm, scorer, training, held_out, probe_logprobs, record)


def finish(trainer: "Trainer", parts: Parts) -> dict[str, Any]:
    """Vet the policy, and share its work among the processes. Returns the content of config.json."""
    s = trainer.s
    if not s.resume:  # a run goes on as it began
        vet.check_padding(trainer.policy, parts.tokenizer, parts.probe_logprobs)
    queries = data.make_queries(trainer.episodes(1)[:4], trainer.controls)
    vet.check_cache(trainer.policy, queries, tokens=min(s.response_tokens, 20))

    if parallel.processes() > 1:
        parallel.share_rows(trainer.policy)
        parallel.share_rows(trainer.reference)
        if isinstance(trainer.scorer, reward.Classifier):  # a function shares its own work
            vars(trainer.scorer)["logits"] = partial(parallel.by_share, trainer.scorer.logits)
        trainer.after_backward = partial(parallel.average_gradients, trainer.optimizer)

    function = {"reward": f"<{reward_name(s)}>"} if callable(s.reward) else {}
    return vars(s) | function | {"trains": getattr(trainer.policy, "trains", "model")} | parts.record


def load_scorer(s: Settings, sources: Sources) -> reward.Classifier | user_reward.Function:
    if callable(s.reward):
        return user_reward.Function(s.reward, reward_name(s))
    if s.reward and s.reward.startswith("<"):
        raise Refusal(f"this run's reward {s.reward} was given in Python: give it again, in Settings(reward=...)")
    if s.reward:
        return user_reward.load_function(s.reward)
    dtype = torch.bfloat16 if s.precision == "bf16" else torch.float32
    options: dict[str, Any] = dict(positive_label=s.positive_label, form=s.reward_form, device=s.device, dtype=dtype)
    return sources.load("reward_model", s.reward_model, partial(models.load_classifier, **options))


def load_prompts(
    s: Settled, sources: Sources, tokenizer: PreTrainedTokenizerBase, scorer: reward.Scorer
) -> list[data.Prompt]:
    def read(name: str) -> list[data.Prompt]:
        # The built-in openings are short, so a length meant for whole reviews would drop them all.
        min_chars = sources.names["min_chars"] = 0 if "data" in sources.replacements else s.min_chars
        columns, needed = getattr(scorer, "columns", ()), getattr(scorer, "needed_columns", ())
        return read_prompts(
            replace(s, data=name, min_chars=min_chars), tokenizer, columns=columns, needed_columns=needed
        )

    return sources.load("data", s.data, read)


def load_reference(
    name: str, sources: Sources, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """It scores the policy's token ids, so they must mean the same to it."""
    reference, its_tokenizer = sources.load("reference", name, models.load_lm)
    too_few_outputs = len(reference.get_output_embeddings().weight) < len(lm.get_output_embeddings().weight)
    if its_tokenizer.get_vocab() != tokenizer.get_vocab() or too_few_outputs:
        raise Refusal(f"--reference {name} has another vocabulary than --model")
    return reference


def check_classifier(classifier: reward.Classifier, s: Settled, prompts: list[data.Prompt], name: str) -> None:
    models.check_tasks(classifier, s.tasks, name)
    if classifier.form == "template":
        for prompt in prompts:
            chat = data.as_chat(prompt.text or prompt.question, "user") + data.as_chat("Yes.", "assistant")
            through_template(chat, classifier.tokenizer)


def check_tokens(
    s: Settled, lms: list[PreTrainedModel], tokenizer: PreTrainedTokenizerBase, prompts: list[data.Prompt]
) -> None:
    controls = data.make_controls(s.tasks, tokenizer, chat=s.chat, control=not s.no_control)
    if not s.chat and not s.resume:
        vet.check_controls([None] if s.no_control else [*s.tasks], tokenizer)
    vet.check_embeddings(lms[0], tokenizer, [*controls, *(prompt.tokens for prompt in prompts)])
    longest = max(map(len, controls)) + max(len(prompt.tokens) for prompt in prompts)
    for lm in lms:
        vet.check_length(
            lm, query=longest, response=s.response_tokens, advice="lower --prompt-tokens or --response-tokens"
        )
