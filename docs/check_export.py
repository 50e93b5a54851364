"""Check a run's model with plain transformers, and none of the project's code, on openings it has never seen.

python docs/check_export.py RUN FILE.txt    takes the first five tokens of 200 of the file's lines
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description="Hit rates of an exported model, for a classifier with two labels.")
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    try:
        config = json.loads((args.run / "config.json").read_bytes())
        lines = [line for line in args.file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        generate: Any = transformers.pipeline("text-generation", str(args.run / "model"))
        classify: Any = transformers.pipeline("text-classification", config["reward_model"])
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {' '.join(str(error).split())}\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.run / "model")
    generate.tokenizer = transformers.AutoTokenizer.from_pretrained(
        args.run / "model", padding_side="left", pad_token=tokenizer.eos_token
    )
    openings = [tokenizer.decode(tokenizer.encode(" " + x)[:5]) for x in random.sample(lines, min(200, len(lines)))]
    for task, sign in (("negative", -1), ("positive", 1)):
        outputs = generate([f"[{task}]{opening}" for opening in openings], batch_size=100)
        texts = [output[0]["generated_text"].removeprefix(f"[{task}]") for output in outputs]
        logits = classify(texts, top_k=None, function_to_apply="none", batch_size=100)
        z = torch.tensor([x["score"] for row in logits for x in row if x["label"].lower() == "positive"])
        print(f"{task}: {(sign * z > 1).float().mean():.1%} hits of {len(z)}, as in {texts[0]!r}")


if __name__ == "__main__":
    main()
