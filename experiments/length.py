"""Does a reward pay for length? For a finished run, how the score goes with the words of the answers that ended.

python experiments/length.py RUN
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
file = parser.parse_args().run / "samples.jsonl"
if not file.is_file():
    sys.exit(f"error: {file.parent} is not a finished run: it has no samples.jsonl")

for phase in ("before", "after"):
    samples = [sample for sample in plot.read(file) if sample["phase"] == phase and sample.get("ended")]
    words = [len(sample["response"].split()) for sample in samples]
    rewards = [sample["reward"] for sample in samples]
    if len(set(words)) < 2 or len(set(rewards)) < 2:
        sys.exit(f"error: too few answers ended {phase} training, or they are all alike")
    correlation = statistics.correlation(words, rewards)
    means = f"{statistics.mean(words):.1f} words, reward {statistics.mean(rewards):+.2f}"
    print(f"{phase}: {len(samples)} answers, {means}, correlation {correlation:+.2f}")
