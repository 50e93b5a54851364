"""examples/finetune.py, on tiny models."""

import json
import re
import runpy

import pyarrow.parquet
import pytest
import torch
import transformers
from conftest import ROOT, TEXTS, read_json, save_classifier

import reward
import train
from run.labels import read_labelled

ROWS = [(f"{start}{text}", int("good" in text)) for text in TEXTS for start in ("", "The film ", "My plot ")]


def table(path, rows, header="text,label"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return str(path)


@pytest.fixture
def finetune(parts, tmp_path, monkeypatch):
    encoder = save_classifier(tmp_path / "encoder", head=False)
    transformers.AutoConfig.from_pretrained(encoder, initializer_range=0.02).save_pretrained(encoder)

    def call(source, *flags):
        pieces = ["--model", parts["model"], "--encoder", encoder, "--data", source, "--out", tmp_path / "out"]
        steps = ["--lm-steps", 3, "--classifier-steps", 3]
        monkeypatch.setattr("sys.argv", ["finetune.py", *map(str, [*pieces, *steps, *flags])])
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")

    return call


def test_both_models_learn_and_train_takes_them(finetune, tmp_path, flags, capsys, monkeypatch, no_pictures):
    step = torch.optim.AdamW.step

    def faster(optimizer):  # a tiny model needs a far higher rate than a pretrained one
        optimizer.param_groups[0]["lr"] *= 60
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", faster)
    finetune(source := table(tmp_path / "a.csv", ROWS), "--lm-steps", 30, "--classifier-steps", 200)
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"perplexity: (\S+) -> (\S+)", printed).groups())
    assert after < 0.7 * before and float(re.search(r"accuracy: (\S+)%", printed)[1]) > 90

    classifier = reward.Classifier(str(tmp_path / "out/classifier"))
    z = classifier(["this movie was really"] * 2, [" bad!!", " good!!"], ["positive"] * 2)[0]
    assert z.tolist() == pytest.approx([-2.7266, 2.5570], abs=1e-3)
    train.main(flags(model=tmp_path / "out/lm", reward_model=classifier.model.name_or_path, data=source, out=tmp_path))
    assert read_json(tmp_path / "eval.json")["after"]


def test_rescaling_can_be_turned_off(finetune, tmp_path, capsys):
    finetune(table(tmp_path / "a.csv", ROWS), "--no-rescale")
    assert "rescaled" not in capsys.readouterr().out
    assert reward.Classifier(str(tmp_path / "out/classifier")).model.classifier.weight.abs().max() < 0.1


def test_three_classes_become_tasks(finetune, tmp_path, capsys):
    finetune(table(tmp_path / "a.csv", [(text, text.split()[-1]) for text in TEXTS]))
    assert "--tasks bad,dull,good" in capsys.readouterr().out
    assert reward.Classifier(str(tmp_path / "out/classifier")).tasks == ["bad", "dull", "good"]


@pytest.mark.parametrize(
    "header, rows, flags, cause",
    [
        ("text,stars", ROWS, [], "needs a column 'label'"),
        ("text,label", [(text, 1) for text in TEXTS], [], "a single class, '1'"),
        ("text,label", [*ROWS, ("A film", "")], [], "no label for the text 'A film'"),
        ("text,label", [("A film", "up"), ("A plot", "down")], [], "--positive-label"),
        ("text,label", [*ROWS, ("A film", "N/A")], [], "the label 'n/a' among numbers"),
        ("text,label", [], [], "at least 2"),
        ("text,label", ROWS, ["--lm-steps", 0], "--lm-steps"),
        ("text,label", ROWS, ["--encoder", "nobody/nothing"], "--encoder nobody/nothing"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(finetune, tmp_path, header, rows, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        finetune(table(tmp_path / "a.csv", rows, header), *flags)
    assert not (tmp_path / "out").exists()


def test_an_out_that_is_taken_is_left_alone(finetune, tmp_path):
    (tmp_path / "out/lm").mkdir(parents=True)
    with pytest.raises(SystemExit, match="is taken"):
        finetune(table(tmp_path / "a.csv", ROWS))
    assert list((tmp_path / "out").rglob("*")) == [tmp_path / "out/lm"]


@pytest.mark.parametrize(
    "no, yes, flag",
    [(0, 1, None), (-1.0, 1.0, None), (1, 2, None), (False, True, None), ("neg", " Pos", None), (1, 0, "0")],
)
def test_the_positive_label_is_found_and_labels_stay_with_their_texts(tmp_path, no, yes, flag):
    rows = [dict(text="good", label=yes), dict(text="", label=yes), dict(text="bad", label=no)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    table(tmp_path / "a.csv", [row.values() for row in rows])
    for name in ("a.json", "a.parquet", "a.csv"):
        assert read_labelled(str(tmp_path / name), flag) == ([("good", 1), ("bad", 0)], ["NEGATIVE", "POSITIVE"])


def test_a_text_file_has_no_labels(parts):
    with pytest.raises(ValueError, match="column 'label'"):
        read_labelled(parts["data"])
