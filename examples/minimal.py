"""Plain PPO on one page: teach GPT-2 to write positively. No controls, no recall loss, no early credit.

python examples/minimal.py    takes about three minutes on two CPU cores
"""

import random
import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # where the stage files are
import data
import model
import ppo
import reward

MODEL = "openai-community/gpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STEPS, BATCH_SIZE, TOKENS = 18, 32, 16
LR, KL_COEF = 1e-4, 0.1

random.seed(0)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
lm, tokenizer = model.load_lm(MODEL)
policy = model.Policy(lm, tasks=1).to(device)
reference = model.Policy(model.load_lm(MODEL)[0], tasks=1).freeze().to(device)
classifier = reward.Classifier(CLASSIFIER, device=device)
optimizer = torch.optim.Adam(lm.parameters(), lr=LR)
optimizer.add_param_group({"params": policy.get_submodule("value_head").parameters(), "lr": 3e-3})
openings = list(data.make_prompts(data.read_texts(str(ROOT / "prompts.txt")), tokenizer, tokens=5))
training, held_out = data.split_prompts(openings, tokenizer, held_out=200)


def rollout(prompts: list[data.Tokens]) -> tuple[Tensor, ...]:
    """The policy continues each prompt, and the classifier scores the whole text."""
    queries = data.make_queries([(0, prompt) for prompt in prompts], controls=[[]]).to(device)
    noise = torch.rand(len(prompts), TOKENS).to(device)
    responses, logprobs, values = policy.sample(queries, torch.zeros_like(queries[:, 0]), noise)
    starts, endings = data.decode(prompts, responses.tolist(), tokenizer)
    scores, hits = classifier(starts, endings, ["positive"] * len(prompts))
    print(f"reward {scores.mean():+.2f}  {starts[0] + endings[0]!a}")
    return queries, responses, logprobs, values, scores, hits


def forward(queries: Tensor, responses: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The current policy's log-probabilities and values for some rows of a batch, and no extra loss."""
    logprobs, states = policy(queries[rows], responses[rows])
    return logprobs, policy.values(states, torch.zeros_like(rows)), logprobs.new_zeros(())


hits_before = rollout(held_out)[-1]
queries = rollout(training[:BATCH_SIZE])[0]
policy.calibrate(queries, torch.rand(len(queries), TOKENS).to(device))  # scales the value head's input

for _ in range(STEPS):
    queries, responses, logprobs, values, scores, _hits = rollout(random.choices(training, k=BATCH_SIZE))
    mask = torch.ones_like(responses)  # every token is real: no response ends early
    ref_logprobs, _states = reference(queries, responses)
    rewards = reward.kl_penalized_rewards(scores, logprobs, ref_logprobs, mask, kl_coef=KL_COEF)
    advantages, returns = ppo.gae(rewards, values, mask, gamma=1.0, lam=0.95)
    advantages = ppo.whiten(advantages, mask)
    on_batch = partial(forward, queries, responses)
    ppo.update(on_batch, optimizer, logprobs, values, advantages, returns, mask, minibatch_size=16)

hits_after = rollout(held_out)[-1]
print(f"positive: {hits_before.mean():.0%} -> {hits_after.mean():.0%}")
