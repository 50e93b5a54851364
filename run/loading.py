"""From settings to the parts of a trainer: each one found, loaded and vetted."""

import hashlib
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import data
import model
import reward
from run import chats, device, held_out, models, parallel, rows, user_reward, vet
from run.config import fingerprint, read_config
from run.defaults import Settled, settle
from run.prompts import RULES, Reader
from run.refusal import Refusal
from run.reward_names import recorded
from run.settings import Settings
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
    reading = how_to_read(s)
    if s.chat and reading["prompt_rules"] >= 2:
        chats.end_at_turn(lm, tokenizer)
    reference_lm = load_reference(s.reference, sources, lm, tokenizer) if s.reference else None
    positions = min(map(model.position_limit, (lm, reference_lm or lm)))
    functions = list(scorer.functions.values()) if isinstance(scorer, user_reward.Rewards) else []
    reader = Reader(s, tokenizer, reading["date"], reading["prompt_rules"], positions, functions)
    with_skipped = load_prompts(reader, sources)
    prompts = [prompt for prompt in with_skipped if prompt.tokens]
    earlier = held_out.trained_on_earlier(s, tokenizer, sources.names["data"])
    training, held = held_out.split(with_skipped, s.eval_prompts, rules=reader.rules, trained_on=earlier)

    weights = {"model": fingerprint(lm)}  # so that a resumed run can tell whether it still has its models
    if isinstance(scorer, reward.Classifier):
        check_classifier(scorer, s, prompts, sources.names["reward_model"])
        s = replace(s, reward_form=scorer.form)
        weights["reward_model"] = fingerprint(scorer.model)
    if reference_lm:
        weights["reference"] = fingerprint(reference_lm.base_model)
    check_tokens(s, lm, tokenizer, prompts)

    record = reading | {
        "own_task": outputs == 1,
        "trained_on_earlier": tuple(earlier),
        "replacements": sources.replacements,
        "weights_sha256": weights,
        "prompts_sha256": hashlib.sha256(repr([prompt.tokens for prompt in prompts]).encode()).hexdigest(),
    }
    probe_logprobs = vet.plain_logprobs(lm, tokenizer)
    s = replace(s, **sources.names)
    return Parts(s, lm, tokenizer, reference_lm, scorer, training, held, probe_logprobs, record)


def rows_at_once(parts: Parts) -> int:
    s = parts.s
    query = max(len(prompt.tokens) for prompt in parts.prompts + parts.held_out)
    return device.rows_at_once(parts.lm, s.device, query=query, response=s.response_tokens, minibatch=s.minibatch_size)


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

    return vars(s) | {"reward": recorded(s.reward), "trains": getattr(trainer.policy, "trains", "model")} | parts.record


def load_scorer(s: Settings, sources: Sources) -> reward.Classifier | user_reward.Rewards:
    if s.reward:
        return user_reward.load_rewards(s.reward)
    dtype = torch.bfloat16 if s.precision == "bf16" else torch.float32
    options: dict[str, Any] = dict(positive_label=s.positive_label, form=s.reward_form, device=s.device, dtype=dtype)
    return sources.load("reward_model", s.reward_model, partial(models.load_classifier, **options))


def how_to_read(s: Settings) -> dict[str, Any]:
    """A resumed run reads its rows as it did at first."""
    if not s.resume:
        return {"prompt_rules": RULES, "date": datetime.now().isoformat(timespec="seconds")}
    config = read_config(Path(s.resume))
    return {name: config[name] for name in ("prompt_rules", "date")}


def load_prompts(reader: Reader, sources: Sources) -> list[data.Prompt]:
    def read(name: str) -> list[data.Prompt]:
        s = reader.s
        # The built-in openings are short, so a length meant for whole reviews would drop them all.
        sources.names["min_chars"] = 0 if "data" in sources.replacements else s.min_chars
        sources.names["text_column"] = s.text_column or rows.text_column_of(name)
        reader.s = replace(s, **sources.names)
        return reader.read()

    return sources.load("data", reader.s.data, read)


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
            chats.through_template(chat, classifier.tokenizer)


def check_tokens(
    s: Settled, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[data.Prompt]
) -> None:
    controls = data.make_controls(s.tasks, tokenizer, chat=s.chat, control=not s.no_control)
    if not s.chat and not s.resume:
        vet.check_controls([None] if s.no_control else [*s.tasks], tokenizer)
    vet.check_embeddings(lm, tokenizer, [*controls, *(prompt.tokens for prompt in prompts)])
