"""The docs name only what exists, and their examples run."""

import dataclasses
import functools
import importlib
import re
import shlex
import shutil

import pytest
import transformers
from conftest import ROOT, python, save_classifier, save_lm

import run
import train

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = "|".join(path.stem for path in ROOT.glob("*.py"))
SOURCE = "".join(
    path.read_text("utf-8") for pattern in ("*.py", "docs/*.py", "tests/*.py") for path in ROOT.glob(pattern)
)
FLAGS = {run.flag(f.name) for f in dataclasses.fields(train.Settings)} | {"--help"}
FLAGS |= set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', SOURCE))
FLAGS |= {"--nproc-per-node", "--no-deps"}  # torchrun's and pip's


def missing_names(text):
    missing = [flag for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", text) if flag not in FLAGS]
    missing += [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in SOURCE]
    for module, path in re.findall(rf"(?<![\w/.-])({MODULES})\.(?!py\b)(\w+(?:\.\w+)*)", text):
        try:
            functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except AttributeError:
            missing.append(f"{module}.{path}")
    return missing


def example(name):
    return re.search(rf"```python\n(# {name}\n.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.S)[1]


def test_the_check_finds_what_is_missing():
    text = "`ppo.gae` `ppo.gone` `model.Policy.gone` `ppo.py` imdb-train.parquet --lr --gone `test_gone`"
    assert missing_names(text) == ["--gone", "test_gone", "ppo.gone", "model.Policy.gone"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_function_flag_test_and_link_exists(page):
    text = page.read_text("utf-8")
    assert missing_names(text) == []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor.replace("-", " ") in re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
    for command in re.findall(r"python train\.py (--[^`#\n|]*)", text):
        if "--resume" not in command and "--help" not in command:
            train.parse(shlex.split(command))


def test_the_example_loop_learns_with_two_copied_files(tmp_path):
    for name in ("ppo.py", "reward.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "loop.py").write_text(example("loop.py").replace("lr=5e-5", "lr=1e-2"))  # a rate for a tiny model
    classifier = save_classifier(tmp_path / "classifier")
    words = transformers.AutoTokenizer.from_pretrained(classifier)  # the policy writes only words that it knows
    lm = save_lm(tmp_path / "lm", vocab_size=len(words))
    words.save_pretrained(lm)
    result = python("loop.py", lm, classifier, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    scores = [float(line.split()[0]) for line in result.stdout.split("\n")[:-1]]
    assert len(scores) == 15 and min(scores[-3:]) > max(scores[:3])


def test_the_example_reward(tmp_path):
    (tmp_path / "questions.py").write_text(example("questions.py"))
    score = train.reward.load_function(f"{tmp_path}/questions.py:asks")
    assert score([""] * 3, ["Why?", "So.", "So."], ["question", "question", "statement"])[0].tolist() == [4, 0, 4]
