"""examples/pairs.py, reward_model.py and dpo.py."""

import json
import math
import random
import re
import runpy
import shutil

import pair_data
import pytest
import torch
import transformers
from conftest import END, ROOT, TEXTS, read_json, read_lines, run_page, save_classifier, save_lm, save_word_lm
from torch import tensor

import model
import reward
import train

pytestmark = pytest.mark.slow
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
        "dpo": ["--model", parts["model"]],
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
    fit("dpo", PLANTED, "--lr", 3e-3, "--reward-model", parts["reward_model"])
    *_, sentiment, log_ratios, agreement = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"positive: \d+% -> \d+%", sentiment) and agreement.startswith("held-out agreement: 100% of")
    _, held_out = pair_data.split([pair_data.Pair(**row) for row in PLANTED])
    before, after = (model.load_lm(str(x)) for x in (parts["model"], tmp_path / "out"))
    before, after = (dpo["response_logprobs"](model.Policy(lm), its, held_out) for lm, its in (before, after))
    assert log_ratios.endswith("chosen {:+.2f}, rejected {:+.2f}".format(*(after - before).mean(1)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    good, bad = tokenizer.encode(" good bad")
    odds = []
    for folder in (parts["model"], tmp_path / "out"):
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(
            tensor([tokenizer.encode(" My cast was")])
        ).logits
        odds.append(logits[0, -1, good] - logits[0, -1, bad])
    assert odds[1] > odds[0] + 0.7


def test_a_response_counts_alone_with_its_end_whatever_the_lengths_beside_it(tmp_path):
    lm, tokenizer = model.load_lm(save_lm(tmp_path, n_positions=13, initializer_range=0.2))
    rows = [(" film" * 11, " good", ""), (" My", " bad" * 11, " dull"), ("", " good", " bad")]
    ours = dpo["response_logprobs"](model.Policy(lm), tokenizer, [pair_data.Pair(*row) for row in rows])
    for column, (prompt, *responses) in enumerate(rows):
        for side, response in enumerate(responses):
            start, ids = tokenizer.encode(prompt) or [0], tokenizer.encode(response) + [0]
            logprobs = lm(tensor([start + ids])).logits[0, len(start) - 1 :].log_softmax(1)
            expected = sum(logprobs[t, token].item() for t, token in enumerate(ids))
            assert ours[side, column].item() == pytest.approx(expected, abs=1e-4)


def test_logits_are_computed_only_where_the_sides_differ(parts):
    lm, tokenizer = model.load_lm(parts["model"])
    policy, shapes = model.Policy(lm), []
    lm.get_output_embeddings().register_forward_hook(lambda layer, inputs, logits: shapes.append(logits.shape[:2]))
    dpo["response_logprobs"](policy, tokenizer, [pair_data.Pair(" film" * 300 + " ", "good", "bad")])
    assert shapes == [(2, 2)]  # one word, and the end


def test_dpo_learns_to_stop_and_needs_no_classifier_for_it(fit, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(reward, "load_classifier", None)
    fit("dpo", [row | dict(rejected=" good film") for row in PLANTED[:200]], "--lr", 3e-3)
    chances = []
    for folder in (parts["model"], tmp_path / "out"):
        lm, tokenizer = model.load_lm(str(folder))
        chances.append(lm(tensor([tokenizer.encode(" My cast was good")])).logits[0, -1].softmax(0)[0])
    assert chances[1] > 1.3 * chances[0]


def test_a_chat_model_trains_through_its_template_and_stops_where_it_did(fit, tmp_path, capsys):
    lm = save_word_lm(tmp_path / "lm", ["Why", "so", "no", *map(str, range(20))], "llama", eos_token_id=[0, 4])
    rows = [dict(question=f"Why {i}", chosen="so", rejected="no") for i in range(20)]
    fit("dpo", rows, "--model", lm, "--chat", "--prompt-column", "question")
    printed = capsys.readouterr().out
    assert re.search(r"chosen  'Why \d+ so'\n +rejected  'Why \d+ no'", printed)
    assert len(re.findall(r"^  'User: Why \d+' -> ", printed, re.M)) == 2 * 3  # held-out answers, before and after
    saved = read_json(tmp_path / "out/generation_config.json")
    assert saved["eos_token_id"] == [0, 4] and saved["max_new_tokens"] == 256


def test_no_prompt_is_on_both_sides():
    rows = [pair_data.Pair(space + text, "a", "b") for text in TEXTS for space in ("", " ", "")]
    training, held_out = pair_data.split(rows)
    assert len(training) + len(held_out) == len(rows) and held_out
    assert not {pair.prompt.strip() for pair in training} & {pair.prompt.strip() for pair in held_out}
    assert set(pair_data.split(random.sample(rows, len(rows)))[1]) == set(held_out)


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
@pytest.mark.parametrize(
    "row, cause",
    [
        (dict(prompt="a", chosen="b"), "no column 'rejected'"),
        (dict(prompt="a", chosen=["b"], rejected="c"), "role and content"),
        (dict(prompt=True, chosen="b", rejected="c"), "not a string"),
        (dict(prompt="\ud83d", chosen="b", rejected="c"), "UTF-8"),
        ("{", "JSON"),
    ],
)
def test_a_bad_pair_gets_one_line_with_its_number(fit, tmp_path, name, row, cause):
    with pytest.raises(SystemExit, match=f"line 4.*{cause}"):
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
    assert not {row["prompt"] for row in rows} & {prompt.question for prompt in t.held_out}
    with pytest.raises(SystemExit, match="is taken"):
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
    assert sum(counts) == len(pair_data.split([pair_data.Pair(**row) for row in PLANTED[:40]])[0]) < 40


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_pairs_that_cannot_teach_are_skipped_and_counted_or_refused_if_most(fit, capsys, name):
    long, alike = PLANTED[0] | dict(rejected=" film" * 1100), PLANTED[0] | dict(rejected=" good")
    with pytest.raises(SystemExit, match="21 of 41 pairs skipped .21 too long"):
        fit(name, PLANTED[:20] + [long] * 21)
    with pytest.raises(SystemExit, match="5 of 5 pairs skipped .5 with sides that tokenize alike"):
        fit(name, [alike] * 5)
    fit(name, PLANTED[:20] + [long] * 2 + [alike] * 30 + [PLANTED[0] | dict(chosen=None)])
    reasons = r"2 too long .*, 30 with sides that tokenize alike, 1 without a prompt or a response"
    assert re.search(rf"33 of 53 pairs skipped \({reasons}\)", capsys.readouterr().out)


def test_an_uncased_encoder_cannot_learn_capitals(fit):
    with pytest.raises(SystemExit, match="tokenize alike"):
        fit("reward_model", [row | dict(rejected=" GOOD") for row in PLANTED[:9]])


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_a_seeded_sample_is_trained_on_for_some_epochs(fit, tmp_path, monkeypatch, capsys, name):
    counts, logsigmoid, shown = [], torch.nn.functional.logsigmoid, []
    monkeypatch.setattr(torch.nn.functional, "logsigmoid", lambda x: counts.append(len(x)) or logsigmoid(x))
    for seed in (0, 0, 1):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        fit(name, PLANTED, "--max-pairs", 9, "--epochs", 3, "--seed", seed)
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1] and shown[0].splitlines()[2] != shown[2].splitlines()[2]
    assert "of 9 pairs skipped. Training on 7, and holding out 2" in shown[0] and sum(counts) == 3 * 3 * 7


def test_a_decoder_with_a_pad_token_in_its_tokenizer_alone_becomes_a_reward_model(fit, tmp_path):
    decoder = save_lm(tmp_path / "decoder", "llama")
    transformers.AutoTokenizer.from_pretrained(decoder, pad_token=END, padding_side="left").save_pretrained(decoder)
    fit("reward_model", PLANTED, "--encoder", decoder, "--lr", 3e-3)
    good, bad = reward.Classifier(str(tmp_path / "out")).logits([" My cast was good", " My cast was dull film"])
    assert good > bad


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_above_its_line_a_script_needs_only_the_stage_files_and_pair_data(name):
    source = (ROOT / f"examples/{name}.py").read_text("utf-8").partition("# The method ends here")[0]
    source += (ROOT / "examples/pair_data.py").read_text("utf-8")
    ours = {"run", *(path.stem for pattern in ("*.py", "examples/*.py") for path in ROOT.glob(pattern))}
    assert ours & set(re.findall(r"^\s*(?:import|from) (\w+)", source, re.M)) <= {
        "data",
        "model",
        "pair_data",
        "encoder",
    }
    assert callable(run_page(f"examples/{name}.py", source)["fit"])


def test_a_pair_is_the_best_and_the_worst_of_its_samples(trainer):
    t, seen = trainer(), []
    t.scorer = lambda prompts, completions, tasks: seen.extend(completions) or (tensor([1, 2, 0]), None)
    assert [pair[1:] for pair in pairs["make_pairs"](t, 1)] == [(seen[1], seen[2])]
