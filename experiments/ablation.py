"""What do reward shaping (early credit) and the recall loss buy over textbook PPO? One table, at equal training time.

python experiments/ablation.py [--seeds N] [--cost X] [FLAGS]    takes the flags of train.py; five runs per seed
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from run import evaluation
from run.defaults import settle
from run.errors import command_line
from run.flags import Parser, parse
from run.settings import check_setting

RECALL, NO_RECALL, NO_CREDIT = ["--recall-weight", "0.2"], ["--recall-weight", "0"], ["--score-every", "0"]
VARIANTS = {
    "early credit: the defaults": NO_RECALL,
    "both": RECALL,
    "recall loss": RECALL + NO_CREDIT,
    "neither": NO_RECALL + NO_CREDIT,
    "textbook PPO": [*NO_RECALL, *NO_CREDIT, "--lam", "0.95", "--raw-rewards"],
}


def seconds_a_step(flags: list[str]) -> float:
    trainer, _ = train.load(parse(flags))
    trainer.step(1)  # to warm up
    start = time.perf_counter()
    for step in (2, 3, 4):
        trainer.step(step)
    return (time.perf_counter() - start) / 3


def held_out_figures(flags: list[str]) -> list[float]:
    """The objective, averaged over the tasks, and then each task's hit rate."""
    trainer, _ = train.load(parse(flags))
    for step in range(1, trainer.s.steps + 1):
        trainer.step(step)
    tasks = evaluation.measure(trainer)["figures"].values()
    return [statistics.mean(task["objective"] for task in tasks), *(task["hit_rate"] for task in tasks)]


def main() -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--cost", type=float, help="how many times longer a step takes with early credit; default: as timed here"
    )
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="rows; default: all")
    args, flags = parser.parse_known_args()
    check_setting("seeds", args.seeds, {"least": 1})
    check_setting("cost", args.cost, {"above": 0})
    s = settle(parse(flags), outputs=2, chat_model=False)
    cost = args.cost or seconds_a_step(flags) / seconds_a_step(flags + NO_CREDIT)  # the recall loss costs no time
    print("| | steps | objective |", " | ".join(f"hits, {task}" for task in s.tasks), "| lambda |")
    seeds = range(s.seed, s.seed + args.seeds)
    for name in args.only:
        changes = VARIANTS[name]
        steps = round(s.steps * cost) if "--score-every" in changes else s.steps
        runs = [held_out_figures([*flags, *changes, f"--steps={steps}", f"--seed={seed}"]) for seed in seeds]
        objective, *hits = map(statistics.mean, zip(*runs, strict=True))
        each = ", ".join(f"{figures[0]:.2f}" for figures in runs)
        lam = settle(parse(flags + changes), outputs=2, chat_model=False).lam
        cells = [name, str(steps), f"{objective:.2f} ({each})", *(f"{x:.0%}" for x in hits), f"{lam:g}"]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    with command_line():
        main()
