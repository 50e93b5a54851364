"""A run that is stopped at any moment ends as an unbroken one."""

import shutil
import signal
import sys

import pytest
from conftest import ROOT, fails, metrics_of, python, read_json

import train

pytestmark = [
    pytest.mark.usefixtures("no_pictures"),
    pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals"),
]
# Calls 1 to 3 evaluate the untrained model, 4 to 7 are the steps, and 8 to 10 evaluate the trained one.
REWARD = """
import os, signal
calls = 0

def length(prompts, completions, tasks):
    global calls
    calls += 1
    if str(calls) == os.environ.get("BREAK_AT"):
        signal.raise_signal(int(os.environ["BREAK_WITH"]))  # raises an error if there is no such signal
    return [len(text) for text in completions]
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    file = tmp_path_factory.mktemp("reward") / "mine.py"
    file.write_text(REWARD)
    return dict(reward=f"{file}:length", steps=4, save_every=2, kl_target=0.01, kl_horizon=20)


@pytest.fixture(scope="module")
def unbroken(flags, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train.main(flags(out=folder, **options))
    return folder


@pytest.fixture
def stopped(flags, options, tmp_path, monkeypatch):
    def stop(call, number, **changes):
        with monkeypatch.context() as patch:
            patch.setenv("BREAK_AT", str(call))
            patch.setenv("BREAK_WITH", str(int(number)))
            if number == signal.SIGKILL:
                return python(ROOT / "train.py", *flags(out=tmp_path / "run", **options)).returncode
            with pytest.raises(SystemExit) as ending:
                train.main(flags(out=tmp_path / "run", **options | changes))
            return ending.value.code

    return stop


def assert_resumes_to(folder, unbroken):
    train.main(["--resume", str(folder)])
    assert metrics_of(folder) == metrics_of(unbroken)
    for name in ("model/model.safetensors", "eval.json", "samples.jsonl", "tokens.json"):
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes(), name
    assert not list(folder.glob("checkpoint*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("call, steps", [(2, 0), (4, 1), (6, 3), (9, 4)])
def test_after_a_signal(stopped, unbroken, tmp_path, capsys, number, call, steps):
    assert stopped(call, number) == 130
    assert len(metrics_of(tmp_path / "run")) == steps and "--resume" in capsys.readouterr().err
    assert_resumes_to(tmp_path / "run", unbroken)


def test_after_a_hard_kill_with_half_written_files_and_a_move(stopped, unbroken, tmp_path):
    assert stopped(7, signal.SIGKILL) == -signal.SIGKILL
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "epi')
    (tmp_path / "run/checkpoint.pt.partial").write_text("half")
    assert_resumes_to((tmp_path / "run").rename(tmp_path / "moved"), unbroken)


@pytest.mark.parametrize("every, exists", [(2, True), (0, False)])
def test_after_the_reward_fails(stopped, unbroken, tmp_path, every, exists):
    assert "mine.py:length" in stopped(7, -1, save_every=every)
    assert (tmp_path / "run/checkpoint.pt").exists() == exists
    assert_resumes_to(tmp_path / "run", unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_good(stopped, unbroken, tmp_path):
    import resource

    stopped(4, signal.SIGINT)
    checkpoint, limits = (tmp_path / "run/checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2, limits[1]))
    try:
        message = fails("--resume", tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "can't write" in message and "too large" in message
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == checkpoint
    assert_resumes_to(tmp_path / "run", unbroken)


def test_changed_settings_or_data_are_refused(stopped, parts, flags, options, tmp_path):
    texts = shutil.copy(parts["data"], tmp_path / "texts.txt")
    stopped(4, signal.SIGINT, data=texts)
    assert "--lr 0.5: the run has 0.001" in fails("--resume", tmp_path / "run", "--lr", 0.5)
    original = texts.read_text()
    texts.write_text(original + "\nOne more")
    assert "texts.txt have changed" in fails("--resume", tmp_path / "run")
    texts.write_text(original)
    train.main(flags(resume=tmp_path / "run", out=tmp_path / "run", data=texts, **options))  # the same flags are fine
    assert read_json(tmp_path / "run/eval.json")["after"]


def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(stopped, tmp_path):
    stopped(4, signal.SIGINT)
    (tmp_path / "run/checkpoint.pt").write_text("junk")
    assert "checkpoint.pt" in fails("--resume", tmp_path / "run")
    assert len(metrics_of(tmp_path / "run")) == 1


def test_a_complete_run_is_left_alone(unbroken, capsys):
    before = (unbroken / "metrics.jsonl").read_bytes()
    train.main(["--resume", str(unbroken)])
    assert "already complete" in capsys.readouterr().out and (unbroken / "metrics.jsonl").read_bytes() == before
