"""A template for your own project: teach a chat model to obey a rule, with model.py, reward.py and ppo.py.

python examples/chat.py    takes about five minutes on two CPU cores, and saves the model under runs/
"""

import random
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the stage files are
import model
import ppo
import reward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10
BATCH_SIZE = 32
TOKENS = 28  # at most, in an answer
LR = 3e-5
KL_COEF = 0.02  # a reward from 0 to 1 needs a small coefficient

SYSTEM = {"role": "system", "content": "Be brief."}
FORMS = ["What is a {}?", "Describe a {}.", "Tell me about a {}.", "Explain what a {} is."]
NOUNS = """bridge volcano library piano camel desert telescope farmer river candle museum bicycle forest doctor castle
whale clock garden hammer planet bakery spider train mirror teacher glacier kite harbor violin rabbit compass school
cloud ladder tiger market window pilot lake camera penguin hospital rainbow pencil mountain lighthouse guitar"""
TOPICS = NOUNS.split()
TRAINING = [(form.format(topic), topic) for topic in TOPICS[:-16] for form in FORMS]
HELD_OUT = [(form.format(topic), topic) for topic in TOPICS[-16:] for form in FORMS]


def on_target(answer: str, topic: str, ended: bool) -> bool:
    """The rule: one whole sentence of 6 to 20 words that names the topic. No empty or fixed reply can meet it."""
    one_sentence = ended and re.fullmatch(r"[^.!?\n]+\.", answer.strip()) is not None
    return one_sentence and 6 <= len(answer.split()) <= 20 and topic in answer.lower()


random.seed(0)
torch.manual_seed(0)
lm, tokenizer = model.load_lm(MODEL)
stop_at = model.end_tokens(lm, tokenizer)
policy = model.Policy(lm).to(model.best_device())
reference = policy.frozen_copy()
optimizer = torch.optim.Adam(policy.parameter_groups(lr=LR, head_lr=1e-3))


def rollout(questions: list[tuple[str, str]]) -> tuple[model.Rollout, Tensor]:
    """The policy's answers, and their task rewards, (batch,)."""
    chats = [[SYSTEM, {"role": "user", "content": f"{text} Answer in one short sentence."}] for text, _ in questions]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True)  # without padding
    batch = policy.generate(prompts.input_ids, tokens=TOKENS, stop_at=stop_at)
    answers = tokenizer.batch_decode(batch.responses, skip_special_tokens=True)
    ended = [token in stop_at for token in batch.responses[:, -1].tolist()]
    hits = list(map(on_target, answers, [topic for _, topic in questions], ended))
    print(
        f"{sum(hits) / len(hits):4.0%} in {batch.mask.sum() / len(hits):.0f} tokens  {questions[0][0]} {answers[0]!a}"
    )
    return batch, batch.values.new_tensor(hits)


before = rollout(HELD_OUT)[1]
for _step in range(STEPS):
    batch, task_rewards = rollout(random.choices(TRAINING, k=BATCH_SIZE))
    if task_rewards.min() == task_rewards.max():  # an update would follow noise
        print("The reward gives no signal: every answer earned the same.")
        continue
    task_rewards = task_rewards - task_rewards.mean()  # or a constant would look like credit for ending
    ref_logprobs, _ = reference.evaluate(batch)
    rewards = reward.kl_penalized_rewards(task_rewards, batch.logprobs, ref_logprobs, batch.mask, kl_coef=KL_COEF)
    advantages, returns = ppo.gae(rewards, batch.values, batch.mask, gamma=1.0, lam=0.95)
    advantages = ppo.whiten(advantages, batch.mask)
    forward = partial(policy.evaluate, batch)
    ppo.update(forward, optimizer, batch.logprobs, batch.values, advantages, returns, batch.mask, minibatch_size=16)
after = rollout(HELD_OUT)[1]

folder = time.strftime("runs/chat-%Y%m%d-%H%M%S")
policy.export(folder, tokenizer, tokens=TOKENS, stop_at=stop_at)
print(f"Model: {folder}")
print(f"on target: {before.mean():.0%} -> {after.mean():.0%}")
