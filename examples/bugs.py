"""An exercise: five copies of `token_logprobs` from minimal.py, of which one is right. Tell them by what they print.

python examples/bugs.py    takes a few seconds. The answers are at the end of this file, so run it before you read it
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "openai-community/gpt2"
PROMPT = "The film was made in the United"
RESPONSE = " States, and I like it"

page = Path(__file__).with_name("minimal.py").read_text(encoding="utf-8")
(source,) = re.findall(r"^def token_logprobs.*?\n\n\n", page, re.MULTILINE | re.DOTALL)

transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
response = tokenizer.encode(RESPONSE)
tokens = torch.tensor([tokenizer.encode(PROMPT) + response])
logits = transformers.AutoModelForCausalLM.from_pretrained(MODEL)(tokens[:, :-1]).logits


def show(name: str, right: str, wrong: str) -> None:
    names: dict[str, Any] = {"Tensor": torch.Tensor, "TOKENS": len(response)}
    exec(source.replace(right, wrong), names)
    print(name, *(f"{x:8.2f}" for x in names["token_logprobs"](logits, tokens)[0].tolist()))


print(f"Each token's log-probability, after {PROMPT!r}:")
print(" ", *(f"{str(tokenizer.decode([token])).strip():>8}" for token in response))
show("A", "return distributions", "return -distributions")
show("B", "tokens[:, 1:]", "tokens[:, :-1]")
show("C", ".log_softmax(2)", "")
show("D", "", "")
show("E", "log_softmax(2)", "log_softmax(1)")
