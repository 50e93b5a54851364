"""experiments/frontier.py, which compares PPO, DPO and best-of-n."""

import json
import re
import shutil

import pytest
import torch
import transformers
from conftest import TEXTS
from matplotlib.figure import Figure


@pytest.mark.slow
def test_each_curve_shows_the_classifiers_reward_whoever_chose(script, parts, tmp_path, capsys, monkeypatch):
    # The learned reward is 100 minus the classifier's: the two can't be confused, and they rank in opposite orders.
    learned = shutil.copytree(parts["reward_model"], tmp_path / "learned")
    opposite = transformers.AutoModelForSequenceClassification.from_pretrained(learned)
    opposite.classifier.weight.data *= -1
    opposite.classifier.bias.data = 100 - opposite.classifier.bias.data
    opposite.save_pretrained(learned)
    pairs = [json.dumps(dict(prompt=text, chosen=" good", rejected=" bad")) for text in TEXTS]
    (tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # no bf16, which counts in halves near 100
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, out: figures.append(self) or save(self, out))

    pieces = ["--model", parts["model"], "--reward-model", parts["reward_model"], "--data", parts["data"]]
    files = ["--pairs", tmp_path / "pairs.jsonl", "--learned", learned, "--out", tmp_path / "a.png"]
    script("experiments/frontier.py", *pieces, *files, "--steps", 1)

    scores = [tuple(map(float, x)) for x in re.findall(r"classifier (\S+), learned (\S+),", capsys.readouterr().out)]
    assert len(scores) == 7 and all(abs(a) < 50 and a + b == pytest.approx(100, abs=0.02) for a, b in scores)
    curves = {line.get_label(): list(line.get_ydata()) for line in figures[0].axes[0].lines}
    trained = curves["PPO on the classifier"] + curves["PPO on the learned reward"] + curves["DPO"]
    assert trained == pytest.approx([classifier for classifier, _ in scores[:6]], abs=0.01)
    by_classifier, by_learned = curves["best of n by the classifier"], curves["best of n by the learned reward"]
    assert by_classifier[-1] > by_classifier[0] + 0.1 and by_learned[-1] < by_learned[0] - 0.1
    assert by_classifier[0] == pytest.approx(by_learned[0], abs=1e-4)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
