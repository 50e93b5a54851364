"""examples/pairs.py, reward_model.py and dpo.py."""

import json
import math
import random
import re
import runpy

import pytest
import torch
import transformers
from conftest import ROOT, TEXTS, read_json, read_lines, save_classifier, save_lm
from torch import tensor

import model
import reward
import train

pairs, reward_model, dpo = (runpy.run_path(ROOT / f"examples/{name}.py") for name in ("pairs", "reward_model", "dpo"))
PLANTED = [
    dict(prompt=f" {first} {second.rpartition(' ')[0]}", chosen=" good", rejected=" bad" if i % 2 else " dull film")
    for i, (first, second) in enumerate((a, b) for a in TEXTS for b in TEXTS[::3])
]


def save(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture
def fit(script, parts, tmp_path):
    """fit("dpo", rows) runs an example on these pairs, into tmp_path / "out"."""
    encoder = save_classifier(tmp_path / "encoder", head=False)
    transformers.AutoConfig.from_pretrained(encoder, initializer_range=0.02).save_pretrained(encoder)
    models = {
        "reward_model": ["--encoder", encoder],
        "dpo": ["--model", parts["model"], "--reward-model", parts["reward_model"]],
    }

    def call(name, rows, *flags):
        files = ["--pairs", save(tmp_path / "pairs.jsonl", rows), "--out", tmp_path / "out"]
        script(f"examples/{name}.py", *models[name], *files, *flags)

    return call


def test_the_bradley_terry_loss_on_a_worked_case():
    # Margins of log 3 and 0 give the chosen response chances of 3/4 and 1/2.
    loss = reward_model["bradley_terry_loss"](tensor([5 + math.log(3), 1]), tensor([5.0, 1]))
    assert loss.item() == pytest.approx(-(math.log(3 / 4) + math.log(1 / 2)) / 2)


def test_the_dpo_loss_on_a_worked_case():
    # The chosen response is 3 times likelier than it was, and the rejected 3 times rarer: a margin of 0.5 * log 9.
    loss = dpo["dpo_loss"](tensor([[0.3], [0.2]]).log(), tensor([[0.1], [0.6]]).log(), beta=0.5)
    assert loss.item() == pytest.approx(-math.log(3 / 4))


def test_the_reward_model_learns_a_planted_preference_and_ppo_takes_it(fit, tmp_path, flags, capsys, no_pictures):
    fit("reward_model", PLANTED, "--lr", 3e-3, "--minibatch-size", 4)
    assert int(re.search(r"held-out agreement: (\d+)%", capsys.readouterr().out)[1]) >= 95
    prompts, chosen, rejected = zip(*(row.values() for row in PLANTED), strict=True)
    z, _ = reward.Classifier(str(tmp_path / "out"))(prompts * 2, chosen + rejected, ["positive"] * 2 * len(prompts))
    assert z[: len(prompts)].mean() > 1 and (z.mean(), z.std()) == pytest.approx((0, 2), abs=0.3)
    train.main(flags(preset="plain", reward_model=tmp_path / "out", out=tmp_path / "run"))
    assert list(read_json(tmp_path / "run/eval.json")["after"]) == ["positive"]


def test_dpo_learns_a_planted_preference_and_saves_a_plain_model(fit, parts, tmp_path, capsys):
    fit("dpo", PLANTED, "--lr", 3e-3)
    assert re.fullmatch(r"positive: \d+% -> \d+%", capsys.readouterr().out.splitlines()[-1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    good, bad = tokenizer.encode(" good bad")
    odds = []
    for folder in (parts["model"], tmp_path / "out"):
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(
            tensor([tokenizer.encode(" My cast was")])
        ).logits
        odds.append(logits[0, -1, good] - logits[0, -1, bad])
    assert odds[1] > odds[0] + 0.7


def test_a_response_counts_alone_whatever_the_lengths_beside_it(tmp_path):
    lm, tokenizer = model.load_lm(save_lm(tmp_path, n_positions=12))
    rows = [(" film" * 11, " good", ""), (" My", " bad" * 11, " dull"), ("", " good", " bad")]
    ours = dpo["response_logprobs"](model.Policy(lm), tokenizer, [pairs["Pair"](*row) for row in rows])
    for column, (prompt, *responses) in enumerate(rows):
        for side, response in enumerate(responses):
            start, ids = tokenizer.encode(prompt) or [0], tokenizer.encode(response)
            logprobs = lm(tensor([start + ids])).logits[0, len(start) - 1 :].log_softmax(1)
            expected = sum(logprobs[t, token].item() for t, token in enumerate(ids))
            assert ours[side, column].item() == pytest.approx(expected, abs=1e-4)


def test_no_prompt_is_on_both_sides():
    rows = [pairs["Pair"](space + text, "a", "b") for text in TEXTS for space in ("", " ", "")]
    training, held_out = pairs["split"](rows)
    assert len(training) + len(held_out) == len(rows) and held_out
    assert not {pair.prompt.strip() for pair in training} & {pair.prompt.strip() for pair in held_out}
    assert set(pairs["split"](random.sample(rows, len(rows)))[1]) == set(held_out)


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
@pytest.mark.parametrize(
    "row, cause",
    [
        (dict(prompt="a", chosen="b"), "'rejected' is missing"),
        (dict(prompt="a", chosen=[dict(role="assistant", content="b")], rejected="c"), "chat messages"),
        (dict(prompt=None, chosen="b", rejected="c"), "not a string"),
        (dict(prompt="a", chosen="b", rejected=" film" * 1100), "too long"),
        (dict(prompt="\ud83d", chosen="b", rejected="c"), "UTF-8"),
        ("{", "JSON"),
    ],
)
def test_a_bad_pair_gets_one_line_with_its_number(fit, tmp_path, name, row, cause):
    with pytest.raises(SystemExit, match=f"line 4: .*{cause}"):
        fit(name, [*PLANTED[:2], "", row])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_a_folder_that_is_taken_is_left_alone(fit, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("mine")
    with pytest.raises(SystemExit, match="is taken"):
        fit(name, PLANTED[:20])
    assert (tmp_path / "out/config.json").read_text() == "mine"


def test_pairs_are_ranked_by_the_classifier_and_spare_the_held_out_prompts(script, parts, trainer, tmp_path):
    pieces = ["--model", parts["model"], "--reward-model", parts["reward_model"], "--data", parts["data"]]
    script("examples/pairs.py", *pieces, "--count", 60, "--out", tmp_path / "pairs.jsonl")
    rows, t = read_lines(tmp_path / "pairs.jsonl"), trainer()
    chosen, rejected = (t.scorer.logits([x["prompt"] + x[key] for x in rows])[:, 1] for key in ("chosen", "rejected"))
    assert len(rows) > 50 and (chosen > rejected - 0.1).all() and (chosen - rejected).mean() > 0.3
    assert not {row["prompt"] for row in rows} & set(t.tokenizer.batch_decode(t.held_out))
    with pytest.raises(SystemExit, match="must be a new file"):
        script("examples/pairs.py", *pieces, "--out", tmp_path / "pairs.jsonl")


def test_dpo_measures_its_margins_from_the_untrained_model(fit, monkeypatch):
    margins, logsigmoid = [], torch.nn.functional.logsigmoid
    monkeypatch.setattr(torch.nn.functional, "logsigmoid", lambda x: margins.append(x.detach()) or logsigmoid(x))
    fit("dpo", PLANTED[:100], "--lr", 3e-3)
    assert margins[0].abs().max() < 1e-4 and margins[-1].min() > 0.01


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_held_out_pairs_are_never_trained_on(fit, monkeypatch, name):
    counts, logsigmoid = [], torch.nn.functional.logsigmoid
    monkeypatch.setattr(torch.nn.functional, "logsigmoid", lambda x: counts.append(len(x)) or logsigmoid(x))
    fit(name, PLANTED[:40])
    assert sum(counts) == len(pairs["split"]([pairs["Pair"](**row) for row in PLANTED[:40]])[0]) < 40
