"""examples/best_of_n.py."""

import itertools
import runpy

import pytest
import torch
from conftest import ROOT, read_json, save_classifier
from matplotlib.figure import Figure

import train

pytestmark = pytest.mark.slow

SCRIPT = str(ROOT / "examples/best_of_n.py")
example = runpy.run_path(SCRIPT)


@pytest.mark.parametrize("n", range(1, 6))
def test_the_hit_rate_is_the_mean_over_every_choice_of_n(n):
    torch.manual_seed(n)
    rewards, hits = torch.randn(4, 5), torch.randint(2, (4, 5)).float()
    choices = [list(choice) for choice in itertools.combinations(range(5), n)]
    kept = [hits[row, choice][rewards[row, choice].argmax()] for row in range(4) for choice in choices]
    assert example["hit_rate"](rewards, hits, n) == pytest.approx(sum(kept).item() / len(kept))


def test_the_bound_on_kl():
    assert [example["kl_bound"](n) for n in (1, 4, 16)] == pytest.approx([0, 0.636, 1.835], abs=1e-3)


def test_one_command_draws_the_picture(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["best_of_n.py", str(finished), "--samples", "6", "--out", str(tmp_path / "a.png")])
    example["main"]()
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("best of")]
    assert [row[2] for row in rows] == ["1,", "2,", "4,", "6,"]
    gains = torch.tensor([[int(cell[:-1]) for cell in row if cell.endswith("%")] for row in rows]).diff(dim=0)
    assert gains.shape == (3, 3) and gains.min() >= 0 and gains.max() > 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_an_unfinished_run_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["best_of_n.py", str(tmp_path)])
    with pytest.raises(SystemExit, match="not a finished run"):
        runpy.run_path(SCRIPT, run_name="__main__")


def test_a_run_whose_classifier_was_since_replaced_is_refused(script, flags, tmp_path, no_pictures):
    train.main(flags(reward_model=save_classifier(tmp_path / "judge"), steps=0, out=tmp_path / "run"))
    save_classifier(tmp_path / "judge", logits=[0.0, 1.0])
    with pytest.raises(SystemExit, match="other weights than .*judge"):
        script(SCRIPT, tmp_path / "run", "--out", tmp_path / "a.png")


def test_the_picture_shows_what_was_printed_and_what_the_run_measured(script, finished, tmp_path, monkeypatch, capsys):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, out: figures.append(self))
    script(SCRIPT, finished, "--samples", 2, "--out", tmp_path / "a.png")
    printed = capsys.readouterr().out
    for panel, (task, after) in zip(figures[0].axes, read_json(finished / "eval.json")["after"].items(), strict=True):
        best, _, end = (line.get_xydata().tolist() for line in panel.lines)
        assert end == [[after["kl"], after["hit_rate"]]]
        assert best[1][0] == example["kl_bound"](2) and f"{task} {best[1][1]:.0%}" in printed
        assert 0 <= best[0][1] <= best[1][1] <= 1
