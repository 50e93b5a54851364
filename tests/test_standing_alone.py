"""Each file copied alone, and the project installed."""

import ast
import json
import os
import re
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, TEXTS, python, read_json

import data
import model


@pytest.fixture(scope="module")
def printed(tmp_path_factory, parts, finished):
    """The lines that each file prints when it runs alone in a folder."""
    commands = {
        "data.py": [parts["data"], "--model", parts["model"]],
        "model.py": [finished, "This film"],
        "reward.py": ["a good film", "--reward-model", parts["reward_model"]],
        "ppo.py": [],
    }
    with ThreadPoolExecutor() as pool:
        jobs = {name: pool.submit(alone, name, tmp_path_factory.mktemp("alone"), *commands[name]) for name in commands}
    return lambda name: jobs[name].result()


def alone(name, folder, *args):
    result = python(shutil.copy(ROOT / name, folder), *args, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.split("\n")[:-1]


@pytest.mark.processes
def test_data(printed):
    assert printed("data.py") == [" " + text for text in TEXTS[:20]]


@pytest.mark.processes
def test_model(printed):
    lines = printed("model.py")
    assert [line.partition(" This film")[0] for line in lines] == ["[negative]", "[neutral]", "[positive]"]


def test_line_breaks_and_terminal_codes_are_printed_as_escapes(monkeypatch, capsys, tmp_path, parts, finished):
    text, shown = "a\rb\nc\x1bd\x85e\u2028é\tf", r"a\rb\nc\x1bd\x85e\u2028" + "é\tf"
    (tmp_path / "texts.json").write_text(json.dumps([text]))
    data_args = [tmp_path / "texts.json", "--model", parts["model"], "--prompt-tokens", 30]
    for module, args, count in ((data, data_args, 1), (model, [finished, text], 3)):
        monkeypatch.setattr(sys, "argv", ["file.py", *map(str, args)])
        module.main()
        assert [shown in line for line in capsys.readouterr().out.splitlines()] == [True] * count


@pytest.mark.processes
def test_reward(printed):
    lines = printed("reward.py")
    negative, neutral, positive = (float(line.split()[1]) for line in lines)
    assert negative == -positive != 0 and neutral == pytest.approx(4 - 2 * abs(positive), abs=1e-3)


@pytest.mark.processes
def test_ppo(printed):
    assert [float(line.split()[-1]) for line in printed("ppo.py")] == pytest.approx([0.731] * 4, abs=0.02)


@pytest.mark.processes
def test_plot_without_torch(tmp_path, finished):
    shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("*.png"))
    (tmp_path / "torch.py").write_text("raise ImportError")
    assert len(alone("plot.py", tmp_path, "run")) == 3
    assert (tmp_path / "run/tokens.png").read_bytes() == (finished / "tokens.png").read_bytes()


def imports_of(*paths):
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in names}


OURS = {"run", *(path.stem for path in ROOT.glob("*.py"))}


def test_the_stage_files_import_nothing_of_ours_and_run_imports_none_of_them():
    assert not OURS & imports_of(*set(ROOT.glob("*.py")) - {ROOT / "train.py"})
    assert OURS & imports_of(*ROOT.glob("run/*.py")) == {"run"}


def test_every_package_that_we_import_is_required():
    code = [
        path for folder in (".", "run", "examples", "experiments", "tests") for path in (ROOT / folder).glob("*.py")
    ]
    required = set(re.findall(r"^\w+", (ROOT / "requirements.txt").read_text(), re.M))
    local = OURS | {path.stem for path in code}
    assert imports_of(*code) - local - sys.stdlib_module_names == required - {"setuptools"} | {"trl", "peft"}
    ordinary = set(code) - {ROOT / "experiments/trl_grpo.py"}
    assert not {"trl", "peft"} & (required | imports_of(*ordinary))


@pytest.mark.processes
def test_the_installed_command_trains_from_any_folder(tmp_path, flags):
    source, prefix, elsewhere = (tmp_path / name for name in ("source", "prefix", "elsewhere"))
    (source / "runs").mkdir(parents=True)
    shutil.copytree(ROOT / "run", source / "run")
    for file in filter(os.path.isfile, ROOT.glob("[!.]*")):
        shutil.copy(file, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    python("-m", "pip", "install", *offline, "--prefix", prefix, source, check=True)
    elsewhere.mkdir()
    (elsewhere / "model.py").write_text("raise ImportError('the user has a model.py too')")
    packages = next(prefix.rglob("train.py")).parent
    command = next(prefix.glob(f"**/{os.path.basename(sysconfig.get_path('scripts'))}/sentiment-ppo*"))
    result = python(command, *flags(data=None), cwd=elsewhere, env=os.environ | {"PYTHONPATH": str(packages)})
    assert result.returncode == 0, result.stderr
    assert read_json(next(elsewhere.glob("runs/*/config.json")))["data"].endswith(
        os.path.join("sentiment-ppo", "prompts.txt")
    )
