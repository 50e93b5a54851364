"""Print the numbers of the tutorial: one episode of one real batch of examples/minimal.py, through every stage.

python docs/walkthrough.py    stops that script after its fourth step, and reads its variables
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

SOURCE = (Path(__file__).resolve().parent.parent / "examples/minimal.py").read_text(encoding="utf-8")
STEP = 4
EVERY = 4


def main() -> None:
    names: dict[str, Any] = {}
    exec(SOURCE.replace("range(1, STEPS + 1)", f"range(1, {STEP} + 1)").rpartition("\nprint(")[0], names)
    page = SimpleNamespace(**names)
    with torch.no_grad():
        ratios = (page.evaluate(page.policy, page.tokens)[0] - page.old_logprobs).exp()
        ends = range(page.tokens.shape[1] - page.TOKENS, page.tokens.shape[1] + 1, EVERY)
        scores = torch.stack([page.score(page.tokens[:, :end]) for end in ends], dim=1)
    columns = {
        "logprob": page.old_logprobs,
        "reference": page.ref_logprobs,
        "reward": page.rewards,
        "value": page.old_values,
        "advantage": page.returns - page.old_values,
        "return": page.returns,
        "whitened": page.advantages,
        "ratio after": ratios,
    }

    row = int((scores[:, -1] - scores[:, 0]).argmax())  # the response that gained most over its prompt
    print(f"\n{'token':>16}" + "".join(f"{name:>12}" for name in columns))
    for t, token in enumerate(page.tokens[row, -page.TOKENS :]):
        print(f"{page.tokenizer.decode(token)!a:>16}" + "".join(f"{x[row, t]:12.2f}" for x in columns.values()))
    print(f"\n{page.tokenizer.decode(page.tokens[row])!a}")
    print(f"Scores every {EVERY} tokens: {[round(x, 2) for x in scores[row].tolist()]}")
    print(f"Mean ratio after the update: {ratios[page.advantages > 0].mean():.2f} where the advantage is positive,")
    print(f"and {ratios[page.advantages < 0].mean():.2f} where it is negative.")
    print(f"The last minibatch's loss: {page.loss:.3f}, with a value loss of {page.value_loss:.3f}.")


if __name__ == "__main__":
    main()
