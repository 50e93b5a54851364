"""examples/pair_data.py: every published layout gives the same pairs, and each side is tokenized whole."""

import csv
import json

import datasets
import pair_data
import pyarrow.parquet
import pytest
from conftest import END, make_tokenizer
from pair_data import Pair


def turn(role):
    return lambda content: dict(role=role, content=content)


system, user, assistant = map(turn, ["system", "user", "assistant"])
QUESTION, YES, NO = [user("Why?")], [assistant("So.")], [assistant("No.")]
CHAT = Pair(QUESTION, YES, NO)
HISTORY = [system("Be kind."), user("Hi"), assistant("Hello"), user("Why?")]


@pytest.fixture
def read(tmp_path):
    def call(rows, *columns, **options):
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
        return pair_data.read(str(tmp_path / "a.json"), columns, **options)

    return call


@pytest.mark.parametrize(
    "row, expected",
    [
        (dict(prompt="Why?", chosen=" So.", rejected=" No."), Pair("Why?", " So.", " No.")),
        (dict(chosen="H: Why? A: So.", rejected="H: Why? A: Sure."), Pair("H: Why? A:", " So.", " Sure.")),
        (dict(prompt="", chosen="Why? So.", rejected="Why? No."), Pair("Why?", " So.", " No.")),
        (dict(chosen="为什么？是", rejected="为什么？不"), Pair("为什么？", "是", "不")),
        (dict(prompt=QUESTION, chosen=YES, rejected=NO), CHAT),
        (dict(chosen=QUESTION + YES, rejected=QUESTION + NO), CHAT),
        (dict(prompt="Why?", chosen=QUESTION + YES, rejected=QUESTION + NO), CHAT),
        (dict(prompt=QUESTION, chosen=QUESTION + YES, rejected=QUESTION + NO), CHAT),
        (dict(prompt="Why?", chosen=YES, rejected=NO), CHAT),
        (dict(prompt=QUESTION, chosen="So.", rejected="No."), CHAT),
        (dict(prompt="Hi", chosen=HISTORY + YES, rejected=HISTORY + NO), Pair(HISTORY, YES, NO)),
        (dict(prompt=HISTORY, chosen=[YES[0] | dict(name=None)], rejected=NO), Pair(HISTORY, YES, NO)),
    ],
)
def test_a_layout(read, row, expected):
    assert read([row]) == [expected]


def test_columns_are_joined_and_strings_become_turns(read):
    rows = [dict(task="Why?", input=text, chosen="So.", rejected="No.") for text in ("", None, "This.")]
    assert read(rows, "task", "input", chat=True) == [CHAT, CHAT, Pair([user("Why?\n\nThis.")], YES, NO)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "folder"])
def test_a_kind_of_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [dict(prompt=f'"{i}", é\n', chosen="007", rejected="") for i in range(2)]
    path = tmp_path / name
    if name in ("a.csv", "a.tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter="," if name == "a.csv" else "\t").writerows([rows[0], *map(dict.values, rows)])
    elif name in ("a.parquet", "folder"):
        file = path if name == "a.parquet" else path / "train.parquet"
        file.parent.mkdir(exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    else:  # JSON lines
        path.write_text("\n\n".join(map(json.dumps, rows)))
    assert pair_data.read(str(path)) == [Pair(**row) for row in rows]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("prompt", [{}, dict(prompt="")])
def test_answers_that_mostly_begin_alike_are_not_taken_for_whole_dialogues(read, chat, prompt):
    rows = [dict(question=f"{i}?", chosen=f"It is {i}.", rejected=f"It is {i}, duh.") for i in range(8)]
    rows += [dict(question="Who?", chosen="The cat.", rejected="They.")]
    with pytest.raises(ValueError, match="in 1 of 9 pairs the sides share no beginning.* --prompt-column"):
        read([row | prompt for row in rows], chat=chat)
    assert read(rows[:8] * 3 + rows[8:], chat=chat)[-1].prompt in ("", [])  # one broken row is only skipped


@pytest.mark.parametrize(
    "rows, columns, cause",
    [
        ([dict(prompt="a", good="b", bad="c")], [], "no column 'chosen'.* 'chosen' and 'rejected'$"),
        ([dict(prompt="a", chosen="b", rejected="c")], ["q"], "no column 'q'.* --prompt-column"),
        ([dict(prompt="a", chosen=[{"from": "gpt", "value": "b"}], rejected="c")], [], "row 1: .* role and content"),
        (dict(prompt=["a", "b"], chosen=["b"], rejected=["c", "d"]), [], "not equally long"),
    ],
)
def test_what_cannot_be_read_is_named(read, rows, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read(rows, *columns)


def test_a_side_is_tokenized_whole_and_ends_once():
    tokenizer = make_tokenizer()
    expected = tokenizer.encode(" This film") + [0]
    assert len(expected) == 3 and pair_data.encode(pair_data.join(" This ", "film"), tokenizer) == expected
    assert pair_data.encode(" This film" + END, tokenizer) == expected


def test_the_start_token_comes_once():
    tokenizer = make_tokenizer(bos=True)
    tokenizer.chat_template = "<s>{% for x in messages %}{{ x.content }}" + END + "{% endfor %}"
    for whole in (" film", "<s> film", [assistant(" film")]):
        assert tokenizer.decode(pair_data.encode(whole, tokenizer)) == "<s> film" + END


@pytest.mark.parametrize("template, cause", [(None, "no chat template"), ("{{ raise_exception('No') }}", "refuses")])
def test_a_chat_needs_a_template_that_takes_it(template, cause):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        pair_data.encode(QUESTION + YES, tokenizer)


def test_a_reward_model_reads_a_chat_as_a_transcript():
    assert (
        pair_data.plain_text(QUESTION, YES) == pair_data.plain_text(QUESTION, "So.") == "User: Why?\n\nAssistant: So."
    )
