"""Whole runs, and the trainer's steps, on tiny models."""

import dataclasses
import io
import math
import shutil

import pytest
import torch
import transformers
from conftest import TEXTS, fails, metrics_of, read_json, read_lines, save_classifier, save_lm
from torch.testing import assert_close

import run
import train

pytestmark = pytest.mark.usefixtures("no_pictures")
LETTERS = """
def letters(prompts, completions, tasks):
    signs = [1 if task == "words" else -1 for task in tasks]
    return [sign * (min(text.count(" "), 4) - sum(map(str.isdigit, text))) for sign, text in zip(signs, completions)]
"""


def test_a_tiny_model_learns_opposite_behaviour_and_its_export_is_the_policy(tmp_path, flags, monkeypatch):
    (tmp_path / "mine.py").write_text(LETTERS)
    trainers, load = [], train.load
    monkeypatch.setattr(train, "load", lambda s: trainers.append(load(s)) or trainers[0])
    lm = save_lm(tmp_path / "lm", n_embd=64, initializer_range=0.1)
    options = dict(steps=60, batch_size=64, minibatch_size=32, lr=3e-3, kl_coef=0.05, response_tokens=4)
    train.main(
        flags(model=lm, reward=f"{tmp_path}/mine.py:letters", tasks="words,digits", out=tmp_path / "run", **options)
    )
    figures = read_json(tmp_path / "run/eval.json")
    for task in ("words", "digits"):
        assert figures["before"][task]["reward"] < 1 < 2 < figures["after"][task]["reward"]
        assert figures["after"][task]["hit_rate"] is None
    assert not any(row["skipped"] for row in metrics_of(tmp_path / "run"))

    generate = transformers.pipeline("text-generation", str(tmp_path / "run/model"), device="cpu")
    texts = {
        t: generate(f"[{t}] This film was good", num_return_sequences=30, return_full_text=False)
        for t in figures["after"]
    }
    digits = {task: sum(map(str.isdigit, "".join(x["generated_text"] for x in texts[task]))) for task in texts}
    assert digits["digits"] > 50 and digits["words"] < 10
    query = torch.tensor([generate.tokenizer.encode("[words] This film")])
    token, logprob, _ = trainers[0][0].policy.sample(query, torch.tensor([0]), torch.tensor([[0.5]]))
    assert_close(generate.model(query).logits[:, -1].log_softmax(1).gather(1, token), logprob, atol=1e-4, rtol=0)


def test_the_run_folder(finished):
    names = "config.json eval.json metrics.jsonl model rewards.png samples.jsonl tokens.json tokens.png training.png"
    assert sorted(path.name for path in finished.iterdir()) == names.split()
    config = read_json(finished / "config.json")
    assert config["format"] == 1 and config["score_every"] == 2 and config["value_clip"] == "inf"
    assert {f.name for f in dataclasses.fields(train.Settings)} <= set(config)
    assert [(row["step"], row["episodes"]) for row in metrics_of(finished)] == [(1, 12), (2, 24)]
    samples = read_lines(finished / "samples.jsonl")
    for phase, tasks in read_json(finished / "eval.json").items():
        for task, figures in tasks.items():
            rewards = torch.tensor([x["reward"] for x in samples if (x["phase"], x["task"]) == (phase, task)])
            assert figures["reward"] == pytest.approx(rewards.mean().item())
            assert figures["reward_se"] == pytest.approx(rewards.std().item() / 7**0.5)
    generation = read_json(finished / "model/generation_config.json")
    assert (generation["do_sample"], generation["top_k"], generation["max_new_tokens"]) == (True, 0, 6)
    assert generation["temperature"] == generation["top_p"] == 1


CHANGES = dict(
    min_chars=17,
    max_prompts=20,
    tasks="positive,negative",
    prompt_tokens=2,
    response_tokens=5,
    stop_at_eos=True,
    score_every=0,
    kl_coef=1,
    kl_weights="1,2,3",
    kl_target=0.001,
    algo="reinforce",
    gamma=0.5,
    lam=0.1,
    task_weights="1,2,3",
    steps=5,
    batch_size=9,
    minibatch_size=4,
    ppo_epochs=2,
    lr=1e-2,
    head_lr=0.1,
    warmup_steps=0,
    decay_share=1,
    clip=1e-3,
    value_clip=1e-4,
    value_weight=50,
    recall_weight=0.5,
    max_grad_norm=1e-3,
    max_ratio=1.0001,
    preset="notebook",
    seed=1,
    eval_prompts=2,
    precision="bf16",
    positive_label="negative",
    task_tokens="2,6,6",
)


def test_every_setting_changes_something(trainer, tmp_path):
    lm = save_lm(tmp_path, eos_token_id=list(range(30)))

    def outcome(**changes):
        t = trainer(**{"model": lm, "min_chars": 0, "steps": 3} | changes)
        return repr([t.step(step)[1] for step in (1, 2, 3)])

    plain = outcome()
    assert outcome() == plain
    assert [name for name, value in CHANGES.items() if outcome(**{name: value}) == plain] == []
    dependent = {
        "kl_horizon": (10, dict(kl_target=1)),
        "group_size": (3, dict(algo="grpo", group_size=2)),
        "raw_rewards": (True, dict(score_every=0)),
        "no_control": (True, dict(tasks="positive")),
    }
    for name, (value, base) in dependent.items():
        assert outcome(**base | {name: value}) != outcome(**base), name
    tested_elsewhere = set("model reference reward_model reward data text_column device out save_every resume".split())
    assert {*CHANGES, *dependent, *tested_elsewhere} == {f.name for f in dataclasses.fields(train.Settings)}


def test_text_column(tmp_path, trainer):
    (tmp_path / "a.csv").write_text("text,other\nThis,film\nThat,plot")
    t = trainer(data=tmp_path / "a.csv", text_column="other")
    assert sorted(t.tokenizer.batch_decode(t.prompts + t.held_out)) == [" film", " plot"]
    assert t.step(1)[1]["updates"] == 2  # one prompt fills a batch


def test_a_setting_without_effect_is_pointed_out(flags, capsys):
    train.parse(flags(group_size=4))
    assert "--group-size has no effect" in capsys.readouterr().err


def test_flags_override_the_preset():
    s = train.parse(["--preset", "notebook", "--steps", "3"])
    assert (s.steps, s.batch_size, s.lr, s.kl_target, s.recall_weight, s.score_every) == (3, 256, 1.41e-5, 6, 0, 0)


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, (2, 0.5, None)),
        (dict(score_every=1), (1, 0.3, None)),
        (dict(score_every=4), (4, 0.8, None)),
        (dict(score_every=0, lam=0.3), (0, 0.3, None)),
        (dict(algo="grpo", group_size=2), (0, 0.8, None)),
        (dict(preset="neutral", tasks="neutral,negative"), (4, 0.8, (0.25, 1))),
        (dict(preset="plain"), (0, 0.95, None)),
        (dict(preset="neutral"), (4, 0.8, (1, 0.25, 1))),
        (dict(preset="notebook", min_chars=0), (0, 0.95, None)),
    ],
)
def test_scoring_lambda_and_kl_weights_suit_the_other_settings(trainer, changes, expected):
    s = trainer(**changes).s
    assert (s.score_every, s.lam, s.kl_weights) == expected


@pytest.mark.parametrize(
    "changes, weight",
    [
        ({}, 0),
        (dict(recall_weight=0.3), 0.3),
        (dict(score_every=0), 0.2),
        (dict(score_every=0, recall_weight=0), 0),
        (dict(algo="grpo", group_size=2), 0.2),
        (dict(preset="neutral"), 1),
    ],
)
def test_the_recall_loss_steps_in_where_there_is_no_early_credit(trainer, changes, weight):
    assert trainer(**changes).s.recall_weight == weight


def test_the_defaults_suit_a_reward_function_with_tasks_of_its_own(trainer, tmp_path):
    (tmp_path / "mine.py").write_text(LETTERS)
    s = trainer(reward=f"{tmp_path}/mine.py:letters", tasks="words,digits").s
    assert (s.score_every, s.lam, s.kl_weights) == (0, 0.8, None)


def test_the_learning_rate_warms_up_holds_and_decays(trainer):
    t = trainer(steps=8, lr=1.2e-3)
    assert [t.step(n)[1]["lr"] * 1e4 for n in range(1, 9)] == pytest.approx([4, 8, 12, 12, 12, 9, 6, 3])


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("bf16", 0.02)])
def test_the_first_update_sees_ratios_of_one(trainer, precision, tolerance):
    figures = trainer(minibatch_size=12, precision=precision).step(1)[1]
    assert figures["largest_ratio"] == pytest.approx(1, abs=tolerance) and figures["clip_fraction"] == 0


def test_kl_is_summed_over_a_response(trainer, monkeypatch):
    t = trainer(response_tokens=20, kl_target=6, kl_horizon=12, kl_coef=0.2)
    monkeypatch.setattr(t.reference, "forward", lambda *inputs: (t.policy(*inputs)[0] - 0.3, None))
    assert t.step(1)[1]["kl"] == pytest.approx(6, abs=1e-3) and t.kl_coef == pytest.approx(0.2, abs=1e-4)


def test_figures_ignore_what_follows_the_end(trainer, tmp_path, monkeypatch):
    lm = save_lm(tmp_path, eos_token_id=list(range(80)))
    clean, dirty = (trainer(model=lm, stop_at_eos=True) for _ in range(2))
    rollout = dirty.rollout

    def spoil(*args, **options):
        batch = rollout(*args, **options)
        for x in (batch.logprobs, batch.ref_logprobs, batch.values):
            x[~batch.mask] = math.nan
        return batch

    monkeypatch.setattr(dirty, "rollout", spoil)
    figures = clean.step(1)[1]
    assert figures["response_length"] < 5 and dirty.step(1)[1] == figures
    assert dirty.evaluate("after") == clean.evaluate("after")


@pytest.mark.parametrize("size", [1, 12])
def test_responses_of_an_end_token_alone(trainer, tmp_path, size):
    lm = save_lm(tmp_path, eos_token_id=list(range(400)))
    t = trainer(model=lm, stop_at_eos=True, batch_size=size, score_every=0, raw_rewards=True)
    batch, figures = t.step(1)
    assert figures["response_length"] == 1 and figures["skipped"] == 0 and math.isfinite(figures["policy_loss"])
    assert_close(t.estimate(batch)[1][:, 0], batch.scores[:, -1])


def test_a_task_weight_scales_that_tasks_advantages(trainer):
    plain, weighted = trainer(), trainer(task_weights="0,1,3")
    batch = plain.step(1)[0]
    assert_close(weighted.estimate(batch)[0], plain.estimate(batch)[0] * torch.tensor([0, 1, 3])[batch.tasks, None])


def test_the_trace_shows_the_extreme_advantages_and_what_made_them(trainer):
    t = trainer(tasks="positive", score_every=0, kl_weights=1)
    batch = t.step(2)[0]
    batch.ref_logprobs = batch.logprobs - 2
    episodes, advantages = t.trace(batch), t.estimate(batch)[0]
    shown = [token["advantage"] for episode in episodes for token in episode["tokens"]]
    assert (min(shown), max(shown)) == (advantages.min(), advantages.max())
    assert [token["kl_penalty"] for token in episodes[0]["tokens"]] == pytest.approx([-2 * t.kl_coef] * 6, abs=1e-5)
    assert [token["task_reward"] for token in episodes[0]["tokens"]] == [0] * 5 + [episodes[0]["reward"]]


def test_embeddings_and_reference_never_change(trainer):
    t = trainer()
    before = {name: x.clone() for name, x in t.policy.lm.state_dict().items()}
    t.step(1)
    same = {name for name, x in t.policy.lm.state_dict().items() if torch.equal(x, before[name])}
    assert same == {"transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"}
    assert_close(t.reference.lm.state_dict(), before, atol=0, rtol=0)


def test_the_held_out_prompts_do_not_depend_on_the_seed(trainer):
    assert trainer(seed=0).held_out == trainer(seed=1).held_out


@pytest.mark.parametrize("algo", ["ppo", "reinforce", "grpo"])
def test_another_architecture_trains_and_exports(tmp_path, flags, trainer, algo):
    options = dict(model=save_lm(tmp_path / "lm", "llama"), algo=algo, group_size=2, stop_at_eos=True)
    train.main(flags(out=tmp_path / "run", **options))
    trained, original = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in ("run/model", "lm"))
    assert not torch.equal(trained.model.norm.weight, original.model.norm.weight)
    assert (trainer(**options).policy.value_head is None) == (algo != "ppo")


def test_a_guard_that_skips_for_ever_stops_the_run(tmp_path, flags, monkeypatch):
    monkeypatch.setattr(train.model.Policy, "recall_loss", lambda self, states, *_: states.sum() * math.nan)
    assert "gradient is not finite" in fails(*flags(steps=9, out=tmp_path))
    assert [row["skipped"] for row in metrics_of(tmp_path)] == [2] * 5
    with pytest.raises(ValueError, match="--max-ratio"):
        run.check_not_stuck([{"updates": 0, "largest_ratio": 200}] * 5, max_ratio=100)


@pytest.mark.parametrize(
    "changes, cause",
    [
        (dict(tasks="happy"), "unknown task 'happy'"),
        (dict(tasks="positive,positive"), "distinct"),
        (dict(tasks="positive,"), "--tasks"),
        (dict(steps=-1), "--steps must be a number at least 0"),
        (dict(steps="many"), "--steps"),
        (dict(lr="nan"), "--lr"),
        (dict(kl_coef="inf"), "--kl-coef"),
        (dict(clip=0), "--clip"),
        (dict(algo="dpo"), "--algo"),
        (dict(algo="grpo", group_size=5), "multiple"),
        (dict(no_control=True), "single task"),
        (dict(task_weights="1,2"), "--task-weights"),
        (dict(device="abacus"), "--device"),
        (dict(data="missing.txt"), "missing.txt"),
        (dict(min_chars=500), "0 distinct prompts"),
        (dict(model="nobody/nothing"), "--model nobody/nothing"),
        (dict(model="lvwerra/gpt2-imdb"), "--model lvwerra/gpt2-imdb"),  # given by name, so never replaced
        (dict(reward="missing.py:f"), "missing.py"),
        (dict(reward="f"), "FILE.py:FUNCTION"),
        (dict(response_tokens=1100), "limit of 1024"),
        (dict(resume="nowhere"), "no run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, flags, changes, cause):
    assert cause in fails(*flags(out=tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_a_sample_that_the_terminal_cannot_show_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with run.command_line():
        run.say(run.show(dict(reward=1, task="positive", prompt=" café", response="\x1b\n")))
    assert terminal.buffer.getvalue().strip() == rb"+1.00 [positive] caf\xe9|\x1b\n"


def test_a_run_is_never_overwritten(finished, flags):
    before = (finished / "config.json").stat().st_mtime_ns
    assert "already holds a run" in fails(*flags(out=finished))
    assert "a file is in the way" in fails(*flags(out=finished / "config.json"))
    assert (finished / "config.json").stat().st_mtime_ns == before


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), MemoryError(), None])
def test_out_of_memory_names_the_flag(tmp_path, flags, monkeypatch, error):
    def exhaust(*args, **options):
        raise error or torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(train.ppo, "update", exhaust)
    assert "lower --minibatch-size" in fails(*flags(out=tmp_path))


@pytest.mark.parametrize("reachable", [True, False])
def test_defaults_load_when_reachable_and_are_replaced_when_not(tmp_path, parts, flags, monkeypatch, capsys, reachable):
    monkeypatch.chdir(tmp_path)  # where a folder stands in for the hub repository of the same name
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    names = {setting: pair[0 if reachable else 1] for setting, pair in train.DEFAULTS.items()}
    shutil.copytree(parts["model"], names["model"])
    save_classifier(names["reward_model"])
    if reachable:
        (tmp_path / names["data"]).mkdir(parents=True)
        (tmp_path / names["data"] / "train.csv").write_text("\n".join(["text", *(text * 40 for text in TEXTS)]))
    train.main(flags(model=None, reward_model=None, data=None, preset="notebook", out="run"))
    config = read_json(tmp_path / "run/config.json")
    assert all(config[setting].endswith(name) for setting, name in names.items())
    assert set(config["replacements"]) == (set() if reachable else set(names))
    assert config["min_chars"] == (500 if reachable else 0)
    assert capsys.readouterr().err.count("can't be downloaded") == (0 if reachable else 3)


def test_a_replacement_out_of_reach_ends_the_run(flags, monkeypatch):
    monkeypatch.setitem(train.DEFAULTS, "model", ("nobody/first", "nobody/second"))
    assert "--model nobody/second" in fails(*flags(model=None))
