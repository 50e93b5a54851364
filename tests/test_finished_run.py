"""What can be done with a finished run: train on, measure again, and sample."""

import json
import shutil

import pytest
import torch
import transformers
from conftest import fails, read_json, read_lines, save_classifier, save_lm

import model
import train
from run.refusal import printable

pytestmark = pytest.mark.slow


def test_zero_steps_reproduce_a_runs_final_figures(finished, flags, parts, tmp_path, capsys, script):
    train.main(flags(model=finished / "model", reference=parts["model"], steps=0, out=tmp_path))
    after = read_json(finished / "eval.json")["after"]
    again = read_json(tmp_path / "eval.json")
    assert again["before"] == again["after"]
    for task, figures in after.items():  # merging the adapters rounds a little
        for name in ("reward", "hit_rate", "kl", "objective", "perplexity"):
            assert again["after"][task][name] == pytest.approx(figures[name], abs=1e-4), name
    ours, theirs = ([row | {"kl": 0} for row in read_lines(x / "samples.jsonl")[21:]] for x in (tmp_path, finished))
    assert ours == theirs
    assert after["positive"]["kl"] != 0 and not (tmp_path / "model").exists()
    table = capsys.readouterr().out.partition("held out ")[2].partition("\n\n")[0]
    assert f"{after['positive']['reward']:.2f}" in table and "before" not in table and "noise" not in table
    (tmp_path / "rewards.png").unlink()
    script("plot.py", tmp_path)
    assert (tmp_path / "rewards.png").exists()


def test_a_second_opinion(finished, flags, tmp_path, no_pictures):
    judge = save_classifier(tmp_path / "judge", logits=[0.0, 3.0])
    train.main(flags(model=finished / "model", reward_model=judge, steps=0, out=tmp_path / "run"))
    after = read_json(tmp_path / "run/eval.json")["after"]
    assert [figures["reward"] for figures in after.values()] == [-3, -2, 3]


def test_training_on_keeps_measuring_from_the_original(finished, trainer, parts):
    further = trainer(model=finished / "model")
    afresh = trainer(model=finished / "model", reference=finished / "model")
    batch = further.step(1)[0]
    torch.testing.assert_close(batch.ref_logprobs, trainer().reference.evaluate(batch)[0])
    assert batch.kl.abs().mean() > 0.01 > afresh.step(1)[0].kl.abs().mean()


def test_naming_the_model_as_its_own_reference_changes_nothing(trainer, parts):
    assert trainer(reference=parts["model"]).step(1)[1] == trainer().step(1)[1]


def test_a_reference_that_cannot_score_the_policys_tokens_is_refused(tmp_path, flags):
    swapped = save_lm(tmp_path / "swapped")
    core = read_json(tmp_path / "swapped/tokenizer.json")
    vocabulary = core["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "swapped/tokenizer.json").write_text(json.dumps(core))
    for reference, cause in (
        (swapped, "another vocabulary"),
        (save_lm(tmp_path / "small", vocab_size=100), "another vocabulary"),
        (save_lm(tmp_path / "short", n_positions=8), "limit of 8"),
        ("nobody/nothing", "--reference nobody/nothing"),
    ):
        assert cause in fails(*flags(reference=reference, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.fixture
def sample(finished, script, capsys):
    def lines(*args, run=finished):
        script("model.py", run, "This film", *args)
        return capsys.readouterr().out.splitlines()

    return lines


def test_seed_and_samples(sample):
    lines = sample("--seed", 1, "--samples", 2)
    assert [line.split()[0] for line in lines] == ["[negative]"] * 2 + ["[neutral]"] * 2 + ["[positive]"] * 2
    assert len(set(lines)) == 6
    assert lines == sample("--seed", 1, "--samples", 2) != sample("--seed", 2, "--samples", 2)


def test_a_low_temperature_takes_the_likeliest_token(sample, finished):
    lm, tokenizer = model.load_lm(str(finished / "model"))
    query = tokenizer.encode("[positive] This film")
    likeliest = lm(torch.tensor([query])).logits[0, -1].argmax().item()
    for temperature in (0, 0.001):
        line = sample("--temperature", temperature, "--tokens", 1, "--seed", 0)[-1]
        assert line == printable(tokenizer.decode([*query, likeliest], skip_special_tokens=True))


def test_lengths_are_those_of_training_unless_tokens_are_given(sample, finished, tmp_path, monkeypatch):
    capped = shutil.copytree(finished, tmp_path / "capped")
    (capped / "config.json").write_text(json.dumps(read_json(capped / "config.json") | {"task_tokens": [2, 6, 3]}))
    lengths, generate = [], transformers.GenerationMixin.generate

    def measure(self, input_ids, **options):
        outputs = generate(self, input_ids=input_ids, **options)
        lengths.append(outputs.shape[1] - input_ids.shape[1])
        return outputs

    monkeypatch.setattr(transformers.GenerationMixin, "generate", measure)
    sample()
    sample(run=capped)
    sample("--tokens", 9, run=capped)
    assert lengths == [6, 6, 6, 2, 6, 3, 9, 9, 9]


@pytest.mark.parametrize(
    "flag, value",
    [("--samples", 0), ("--tokens", 0), ("--tokens", 2000), ("--temperature", "nan"), ("--seed", 2**64)],
)
def test_a_bad_flag_is_named(sample, flag, value):
    with pytest.raises(SystemExit, match=flag):
        sample(flag, value)
