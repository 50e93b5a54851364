"""Each solution in docs/exercises.md is applied to the source, and does what its exercise asks."""

import math
import re
import sys
import types

import pytest
import torch
from conftest import ROOT, estimate, prompt, run_page, save_chat_lm, save_lm
from torch import tensor
from torch.testing import assert_close

import model
import train
from run.flags import parse

MINIMUM_OF_MEANS = "(ratio * advantages).mean(), (ratio.clamp(1 - clip, 1 + clip) * advantages).mean()"
PAGE = (ROOT / "docs/exercises.md").read_text("utf-8")


def solution(title):
    """The file that an exercise edits, and its text afterward."""
    path, diff = re.search(rf"## {title}\n.*?```diff\n--- (\S+)\n(.*?)```", PAGE, re.S).groups()
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    source = (ROOT / path).read_text("utf-8")
    assert source.count(old) == 1
    return path, source.replace(old, new)


@pytest.fixture
def solved(monkeypatch, flags):
    """solved(title) gives the edited module, and a trainer that uses it."""

    def apply(title, **changes):
        path, source = solution(title)
        module = types.ModuleType("edited")
        monkeypatch.setitem(sys.modules, "edited", module)
        exec(source, vars(module))
        if path != "train.py":
            monkeypatch.setattr(train, path.removesuffix(".py"), module)
        return module, (module if path == "train.py" else train).load(parse(flags(**changes)))[0]

    return apply


def test_a_length_penalty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lm = save_chat_lm("lm")
    sizes = dict(MODEL=lm, STEPS=1, BATCH_SIZE=64, TOKENS=4, TOPICS=["kite"] * 17)
    plain, edited = run_page("examples/chat.py", **sizes), run_page(*solution("A length penalty"), **sizes)
    assert not plain["batch"].mask.all()
    assert_close(plain["rewards"] - edited["rewards"], 0.02 * plain["batch"].mask)


def verdicts(title, capsys, mistake=("", "")):
    path, source = solution(title)
    with pytest.raises(SystemExit) as stop:
        run_page(path, source.replace(*mistake))
    assert stop.value.code  # the other exercise is still open
    return capsys.readouterr().out


def test_write_gae(capsys):
    assert verdicts("Write gae", capsys) == "gae: right\npolicy_loss: not written yet\n"
    assert "lam 0.0, yours gives" in verdicts("Write gae", capsys, ("+= lam *", "+="))
    assert "changed its inputs" in verdicts("Write gae", capsys, ("rewards + next_values", "rewards.add_(next_values)"))


def test_write_policy_loss(capsys):
    assert verdicts("Write policy loss", capsys) == "gae: not written yet\npolicy_loss: right\n"
    assert "ratios [[1.5]]" in verdicts("Write policy loss", capsys, ("torch.min", "torch.max"))
    for mistake in [
        ("ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages", MINIMUM_OF_MEANS),
        ("(logprobs - old_logprobs)", "(logprobs.mean() - old_logprobs.mean())"),
        ("* advantages", "* advantages.mean()"),
        ("advantages).mean()", "advantages).sum(1).mean()"),
        ("1 - clip, 1 + clip", "0.8, 1.2"),
    ]:
        assert "policy_loss: with ratios [[1.5, 0.5" in verdicts("Write policy loss", capsys, mistake)
    assert "not its gradient" in verdicts("Write policy loss", capsys, (").exp()", ").exp().detach()"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_entropy_bonus(solved, tmp_path, precision):
    lm = save_lm(tmp_path, initializer_range=0.3)
    options = dict(model=lm, precision=precision, task_weights="0,0,0", recall_weight=0, steps=100, lr=1e-2)
    _, t = solved("An entropy bonus", **options)  # nothing but the bonus moves the policy
    entropies = [-100 * t.step(step)[1]["extra_loss"] for step in range(1, 11)]
    assert entropies[0] + 0.3 < entropies[-1] < math.log(len(t.tokenizer))


def test_another_kl_estimator(solved):
    edited, t = solved("Another KL estimator", reward_scale=1, score_every=0, lam=0)
    policy, reference = tensor([[0.5, 0.25]]).log(), tensor([[0.25, 0.5]]).log()
    rewards = edited.kl_penalized_rewards(torch.zeros(1), policy, reference, torch.ones(1, 2), kl_coef=1)
    assert_close(rewards, -tensor([[math.log(2) - 0.5, 1 - math.log(2)]]))

    batch = t.rollout(t.episodes(1), t.generator(1), 0)
    batch.scores.fill_(1)
    batch.ref_logprobs = batch.logprobs - 0.1 * torch.rand(batch.mask.shape)
    penalties = t.rewards(batch, t.kl_coef) - t.rewards(batch, 0)
    assert 0 < estimate(t, batch)[0].abs().max() <= penalties.abs().max()


def test_your_own_reward(solved, trainer):
    _, t = solved("Your own reward")
    episodes = [(2, prompt(t.tokenizer.encode(" This")))] * 2
    responses = [t.tokenizer.encode(" film was good"), t.tokenizer.encode(" plot was good")]
    bonus = t.score(episodes, responses, 0)[0] - trainer().score(episodes, responses, 0)[0]
    assert_close(bonus, tensor([[1.0], [0.0]]))
    assert t.step(1)[1]["updates"] == 2


def test_a_wider_clip_upward(solved):
    edited, t = solved("A wider clip upward")
    one = torch.ones(1, 1)
    assert edited.policy_loss(one, 0 * one, one, one, clip=0.2).item() == pytest.approx(-1.28)
    assert edited.policy_loss(-one, 0 * one, -one, one, clip=0.2).item() == pytest.approx(0.8)
    assert t.step(1)[1]["updates"] == 2


def test_dividing_by_the_deviation(solved):
    edited, t = solved("Dividing by the deviation", algo="grpo", group_size=3)
    advantages, _ = edited.group_advantages(tensor([[0.9], [1], [1.1]]), torch.ones(3, 1), group_size=3)
    assert advantages[:, 0].tolist() == pytest.approx([-1, 0, 1], abs=0.01)
    assert t.step(1)[1]["updates"] == 2


def test_every_solution_has_its_test():
    titles = re.findall(r"^## ([^\n]*)\n(?:(?!^## ).)*```diff", PAGE, re.M | re.S)
    assert titles and all("test_" + re.sub(r"\W", "_", title.lower()) in globals() for title in titles)


def test_one_copy_is_right_and_each_bug_prints_something_else(tmp_path, capsys):
    names = run_page("examples/bugs.py", MODEL=save_lm(tmp_path, initializer_range=0.2))
    rows = {line[0]: [float(x) for x in line.split()[1:]] for line in capsys.readouterr().out.splitlines()[2:]}
    batch = model.given([names["tokenizer"].encode(names["PROMPT"])], [names["response"]], "cpu")
    right = model.Policy(model.load_lm(str(tmp_path))[0]).evaluate(batch)[0][0]
    assert rows["D"] == pytest.approx(right.tolist(), abs=0.01) and len(set(map(str, rows.values()))) == 5
