"""The values that flow through a step, against cases worked on paper and plain transformers."""

import math

import pytest
import torch
import transformers
from conftest import save_lm
from torch import tensor
from torch.testing import assert_close

import ppo
import reward
import train


def paper_batch(**changes):
    """Two episodes of four tokens, for tasks 0 and 2. The second ends after three. Prefixes are 0, 2 and 4 tokens."""
    fields = dict(
        episodes=[(0, [5]), (2, [6])],
        tasks=tensor([0, 2]),
        queries=tensor([[5], [6]]),
        responses=tensor([[7, 8, 9, 7], [7, 8, 0, 9]]),
        mask=tensor([[1, 1, 1, 1], [1, 1, 1, 0]]).bool(),
        logprobs=tensor([[-1.0, -2, -3, -4], [-1, -1, -2, -99]]),
        ref_logprobs=tensor([[-2.0, -2, -2, -6], [-3, -1, -3, -7]]),
        values=tensor([[1.0, 2, 0, 1], [0, 1, 1, 50]]),
        scores=tensor([[1.0, 3, 2], [0, -1, 4]]),
        hits=tensor([0.0, 1]),
    )
    return train.Batch(**fields | changes)


@pytest.mark.parametrize(
    "changes, expected",
    [
        (dict(score_every=2, kl_weights="1,1,1"), [[-0.1, 2, 0.1, -1.2], [-0.2, -1, 4.9, 0]]),
        (dict(score_every=2, kl_weights="2,7,0"), [[-0.2, 2, 0.2, -1.4], [0, -1, 5, 0]]),
    ],
)
def test_rewards(trainer, changes, expected):
    assert_close(trainer(response_tokens=4, **changes).rewards(paper_batch(), 0.1), tensor(expected))


def test_rewards_without_early_credit(trainer):
    rewards = trainer(score_every=0, kl_weights="1,1,1").rewards(paper_batch(), 0.1)
    assert_close(rewards, tensor([[-0.1, 0, 0.1, 1.8], [-0.2, 0, 3.9, 0]]))


def test_advantages_and_returns(trainer):
    batch, rewards = paper_batch(), tensor([[0.0, 0, 0, 2], [0, 0, 4, 0]])
    advantages, returns = trainer(gamma=0.5, lam=0.25).advantages(batch, rewards)
    raw = tensor([[-0.240234375, -1.921875, 0.625, 1], [0.484375, -0.125, 3, 0]])
    assert_close(returns, raw + batch.values * batch.mask)
    for row, length in enumerate((4, 3)):
        assert_close(advantages[row, :length], (raw[row, :length] - raw[row, :length].mean()) / raw[row, :length].std())


def test_a_steps_metrics(trainer):
    returns = tensor([[2.0, 2, 0, 0], [0, 2, 1, 50]])
    metrics = trainer(recall_weight=0.5).measure(paper_batch(), returns, {"recall_loss": 0.3})
    expected = {
        "reward/negative": 2,
        "reward/positive": 4,
        "hit_rate/negative": 0,
        "hit_rate/positive": 1,
        "kl/negative": 2,
        "kl/positive": 3,
        "kl": 2.5,
        "entropy": 2,
        "response_length": 3.5,
        "recall_loss": 0.6,
        "explained_variance": 1 - (20 / 49) / (6 / 7),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert math.isnan(metrics["reward/neutral"])


def test_held_out_figures(trainer, monkeypatch):
    t = trainer(tasks="positive", eval_prompts=2, kl_coef=0.5, kl_weights="1")
    monkeypatch.setattr(t, "rollout", lambda *args, **keywords: paper_batch(episodes=[(0, [5]), (0, [6])]))
    expected = dict(reward=3, reward_se=1, hit_rate=0.5, kl=2.5, distinct_2=4 / 5, perplexity=math.exp(19 / 7))
    expected["objective"] = 3 - 0.5 * 2.5
    assert t.evaluate("after")["figures"]["positive"] == pytest.approx(expected)


def test_evaluation_uses_each_held_out_prompt_for_each_task(trainer):
    t = trainer()
    asked = [(sample["task"], sample["prompt"]) for sample in t.evaluate("before")["samples"]]
    assert asked == [(task, t.tokenizer.decode(prompt)) for task in t.s.tasks for prompt in t.held_out]


def test_a_hole_in_the_mask_is_stepped_over():
    mask, log_ratio = tensor([[1, 0, 1, 1, 0]]), tensor([[1, math.nan, 2, -1, math.nan]])
    rewards = reward.kl_penalized_rewards(tensor([4.0]), log_ratio, torch.zeros(1, 5), mask, kl_coef=0.5)
    assert rewards.tolist() == [[-0.5, 0, -1, 4.5, 0]]
    advantages, returns = ppo.gae(rewards, tensor([[1, 99, 2, 0.5, 99]]), mask, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [[-0.9375, 0, -1.75, 4, 0]]
    assert returns.tolist() == [[0.0625, 0, 0.25, 4.5, 0]]
    assert reward.early_credit(tensor([[1.0, 3, 2, 4, 4, 4]]), mask, every=1).tolist() == [[2, 0, -1, -2, 0]]


def test_the_rollout_is_what_plain_models_say(trainer, tmp_path):
    name = save_lm(tmp_path, initializer_range=0.2, eos_token_id=list(range(40)))
    t = trainer(model=name, stop_at_eos=True, score_every=2, lr=1e-2, minibatch_size=1)
    t.step(1)  # so that policy and reference differ
    batch = t.rollout(t.episodes(2), t.generator(2), 2)
    original = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert not batch.mask.all()
    for row, ((task, prompt), response) in enumerate(zip(batch.episodes, batch.tokens, strict=True)):
        tokens = t.tokenizer.encode(f"[{t.s.tasks[task]}]") + prompt + response
        for lm, ours in ((t.policy.lm, batch.logprobs), (original, batch.ref_logprobs)):
            logprobs = lm(tensor([tokens])).logits[0, -len(response) - 1 : -1].log_softmax(1)
            assert_close(ours[row, : len(response)], logprobs[range(len(response)), response], atol=1e-4, rtol=0)
        texts = [t.tokenizer.decode(prompt + response[:n], skip_special_tokens=True) for n in (0, 2, 4, 6)]
        scores, hits = t.scorer(texts, [""] * 4, [t.s.tasks[task]] * 4)
        assert_close((batch.scores[row], batch.hits[row]), (scores, hits[-1]), atol=1e-4, rtol=0)
        assert batch.tasks[row] == task


def test_chunks_do_not_change_the_rollout(trainer):
    whole, chunked = (trainer(minibatch_size=size) for size in (12, 1))
    batches = [t.rollout(t.episodes(1), t.generator(1), 0) for t in (whole, chunked)]
    assert batches[0].tokens == batches[1].tokens


def test_each_step_has_its_own_prompts_and_noise(trainer):
    t = trainer(lr=0)
    first, later = (t.step(step)[0] for step in (1, 4))
    assert first.episodes != later.episodes
    assert (first.responses == later.responses).float().mean() < 0.1  # a fresh tiny model all but ignores its prompt


def test_minibatches_are_shuffled_anew_at_each_step(trainer):
    t, orders = trainer(lr=0), []
    batch, forward = t.step(1)[0], t.policy.forward
    t.policy.forward = lambda queries, responses: orders.append(responses.tolist()) or forward(queries, responses)
    for step in (1, 2):
        t.update(batch, batch.values, batch.values, t.generator(step))
    assert orders[:2] != orders[2:]


def test_the_update_gets_its_epochs_and_its_gradient_norm(trainer):
    t, norms = trainer(ppo_epochs=3, max_grad_norm=1e-3), []

    def record(optimizer, *_):
        norms.append(torch.cat([p.grad.flatten() for p in ppo.parameters_of(optimizer)]).norm().item())

    t.optimizer.register_step_pre_hook(record)
    t.step(1)
    assert norms == pytest.approx([1e-3] * 6, rel=1e-3)


def test_a_group_shares_its_query(trainer):
    episodes = trainer(algo="grpo", group_size=2).step(1)[0].episodes
    assert episodes[::2] == episodes[1::2]


def test_grpo_compares_whole_responses():
    advantages, _ = ppo.group_advantages(tensor([[3.0, 0], [0, 1]]), torch.ones(2, 2), group_size=2)
    assert advantages.sign().tolist() == [[1, 1], [-1, -1]]


def test_a_step_follows_the_gradient_of_the_textbook_loss(trainer, tmp_path):
    lm = save_lm(tmp_path, initializer_range=0.2, eos_token_id=list(range(40)))
    options = dict(model=lm, stop_at_eos=True, minibatch_size=12, max_grad_norm="inf", kl_coef=0.3, lr=1e-2)
    t, twin = (trainer(value_weight=0.7, recall_weight=0.4, **options) for _ in range(2))
    t.step(1), twin.step(1)
    gradients = []
    t.optimizer.register_step_pre_hook(lambda o, *_: gradients.extend(p.grad.clone() for p in ppo.parameters_of(o)))
    batch, metrics = t.step(2)

    advantages, returns = twin.advantages(batch, twin.rewards(batch, 0.3))
    logprobs, states = twin.policy(batch.queries, batch.responses)
    inputs, tasks = twin.policy.standardize(states), batch.tasks[:, None].expand(-1, 6)
    values = twin.policy.value_head(inputs.detach()).gather(2, tasks[..., None])[..., 0]
    value_loss = (values - returns)[batch.mask].square().mean() / 2
    recall_loss = torch.nn.functional.cross_entropy(twin.policy.recall_head(inputs)[batch.mask], tasks[batch.mask])
    loss = -(advantages * logprobs)[batch.mask].mean() + 0.7 * value_loss + 0.4 * recall_loss
    assert_close(gradients, list(torch.autograd.grad(loss, ppo.parameters_of(twin.optimizer))), atol=1e-4, rtol=1e-3)
    assert_close(batch.values, values, atol=1e-4, rtol=0)
    assert (metrics["value_loss"], metrics["recall_loss"]) == pytest.approx(
        (value_loss.item(), recall_loss.item()), 1e-4
    )


@pytest.mark.parametrize("flag, loss", [("clip", "policy_loss"), ("value_clip", "value_loss")])
def test_each_clip_reaches_its_own_loss(trainer, monkeypatch, flag, loss):
    seen, function = [], getattr(ppo, loss)
    monkeypatch.setattr(ppo, loss, lambda *args, clip: seen.append(clip) or function(*args, clip=clip))
    trainer(**{flag: 0.37}).step(1)
    assert seen == [0.37, 0.37]


def test_the_blocks_and_the_heads_move_at_their_own_rates(trainer):
    t = trainer(lr=1e-3, head_lr=5e-2, warmup_steps=0, minibatch_size=12)
    weights = t.policy.lm.transformer.ln_f.bias, t.policy.value_head.weight
    t.step(1)  # both start at 0, and Adam's first step is as long as its rate
    assert [weight.abs().max().item() for weight in weights] == pytest.approx([1e-3, 5e-2], rel=1e-3)


def test_the_kl_coefficient_adapts_and_is_used(trainer, monkeypatch):
    t, used = trainer(kl_coef=0.2, kl_target=6, kl_horizon=24), []
    rewards = t.rewards
    monkeypatch.setattr(t, "rewards", lambda batch, kl_coef: used.append(kl_coef) or rewards(batch, kl_coef))
    logged = [t.step(step)[1]["kl_coef"] for step in (1, 2)]
    assert used == logged == pytest.approx([0.2, 0.18])


def test_the_update_clips_the_gradient_and_reports_it():
    weight, zeros = torch.zeros(2, 2, requires_grad=True), torch.zeros(2, 2)
    log_ratios, mask = tensor([[1.1, 2], [0.5, 9]]).log(), tensor([[1, 1], [1, 0]])

    def forward(rows):
        return log_ratios[rows], zeros, 3 * weight[0, 0] + 4 * weight[1, 1]

    optimizer = torch.optim.SGD([weight], lr=1)
    metrics = ppo.update(forward, optimizer, zeros, zeros, zeros, zeros, mask, minibatch_size=2, max_grad_norm=0.5)
    assert_close(weight.detach(), tensor([[-0.3, 0], [0, -0.4]]))
    assert [metrics[name] for name in ("grad_norm", "clip_fraction", "largest_ratio")] == pytest.approx([5, 2 / 3, 2])


def test_the_updates_metrics_are_summarized_over_minibatches():
    rows = [(1.0, 2.0, True), (2.0, 9.0, False), (6.0, 3.0, True)]
    log = [dict(zip(("loss", "largest_ratio", "updates"), map(tensor, row), strict=True)) for row in rows]
    assert ppo.summarize(log) == dict(loss=3, largest_ratio=9, updates=2, skipped=1)


def test_centring_takes_each_tasks_mean_off_the_last_token():
    rewards, mask = tensor([[1.0, 2], [6, 0], [0, 7]]), tensor([[1, 1], [1, 0], [1, 1]])
    centred = reward.centre(rewards, tensor([2.0, 6, 7]), tensor([0, 0, 1]), mask)
    assert centred.tolist() == [[1, -2], [2, 0], [0, 7]]


def paid(parts, lm, function, **changes):
    options = parts | dict(model=lm, reward_model=None, reward=function, stop_at_eos=True, response_tokens=20)
    return train.load(train.Settings(**options | changes))[0]


@pytest.mark.parametrize(
    "changes",
    [{}, dict(gamma=0.9), dict(score_every=3), dict(algo="reinforce", gamma=0.9), dict(algo="grpo", group_size=2)],
)
def test_a_constant_in_the_reward_changes_no_advantage(parts, tmp_path, changes):
    lm, results = save_lm(tmp_path, eos_token_id=list(range(36))), []
    for shift in (0, 50):

        def lengths(completions, tasks, shift=shift, **_):
            return [len(text) + shift * len(task) for text, task in zip(completions, tasks, strict=True)]

        t = paid(parts, lm, lengths, **changes)
        results.append(t.estimate(t.step(1)[0])[0])
    assert_close(*results, atol=1e-2, rtol=0)


@pytest.mark.parametrize("constant", [4, -4])
def test_a_constant_reward_leaves_the_length_alone(parts, tmp_path, constant):
    def nearly_constant(tasks, **_):  # by row, whatever the text
        return [constant + row % 2 / 10 for row in range(len(tasks))]

    lm = save_lm(tmp_path, eos_token_id=list(range(36)))
    t = paid(parts, lm, nearly_constant, steps=40, batch_size=32, minibatch_size=16)
    lengths = [t.step(step)[1]["response_length"] for step in range(1, 41)]
    assert 5.5 < sum(lengths[-5:]) / 5 < 10


def test_the_objective_is_reward_less_the_price_of_kl(trainer):
    t = trainer(kl_coef=0.5, kl_weights="1,2,0", lr=1e-2)
    t.step(1)
    metrics, figures = t.step(2)[1], t.evaluate("after")["figures"]
    for task, price in dict(negative=0.5, neutral=1, positive=0).items():
        assert metrics[f"objective/{task}"] == pytest.approx(metrics[f"reward/{task}"] - price * metrics[f"kl/{task}"])
        assert figures[task]["objective"] == pytest.approx(figures[task]["reward"] - price * figures[task]["kl"])
        assert abs(figures[task]["kl"]) > 1e-3  # or any price would pass


def test_the_classifier_reads_chunks_of_like_length_and_scores_each_text_as_alone(trainer):
    classifier, shapes = trainer().scorer, []
    texts = [" ".join(["good", "bad", "film"][i % 3 :] * (1 + i % 2 * 9)) for i in range(128)]
    alone = torch.cat([classifier.logits([text]) for text in texts])
    classifier.model.register_forward_pre_hook(lambda _, x, y: shapes.append(y["input_ids"].shape), with_kwargs=True)
    assert_close(classifier.logits(texts), alone, atol=1e-4, rtol=0)
    assert shapes == [(64, 5), (64, 32)]


def test_a_function_gets_no_more_texts_at_once_than_a_batch_has(parts):
    sizes = []
    t = paid(parts, parts["model"], lambda tasks, **_: sizes.append(len(tasks)) or [0] * len(tasks), score_every=10)
    t.step(1)
    assert sizes == [12, 12, 12]
