"""experiments/frontier.py, which compares PPO, DPO and best-of-n."""

import json
import re

import pytest
from conftest import TEXTS
from matplotlib.figure import Figure


@pytest.mark.slow
def test_each_curve_shows_what_was_measured(script, parts, tmp_path, capsys, monkeypatch):
    pairs = [json.dumps(dict(prompt=text, chosen=" good", rejected=" bad")) for text in TEXTS]
    (tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, out: figures.append(self) or save(self, out))
    pieces = ["--model", parts["model"], "--reward-model", parts["reward_model"], "--data", parts["data"]]
    script(
        "experiments/frontier.py",
        *pieces,
        "--pairs",
        tmp_path / "pairs.jsonl",
        "--out",
        tmp_path / "a.png",
        "--steps",
        1,
    )

    printed = [float(x) for x in re.findall(r", reward (\S+),", capsys.readouterr().out)]
    best, ppo, dpo = (list(line.get_ydata()) for line in figures[0].axes[0].lines)
    assert len(printed) == 6 and ppo + dpo == pytest.approx(printed, abs=0.01)
    assert best == sorted(best) and best[-1] > best[0] + 0.1
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
