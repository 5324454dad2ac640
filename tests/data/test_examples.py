import json
import logging

import pyarrow
import pyarrow.parquet
import pytest

from loopjax.data.examples import answer_turns, read_examples
from loopjax.data.scored import Scored
from loopjax.data.sources import find_sources
from loopjax.errors import UserError
from loopjax.tasks.answer_examples import holding_scored_text


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, Q, A = said("system", "S"), said("user", "Q"), said("assistant", "A")
EARLIER = [said("user", "q"), said("assistant", "a")]
PAIR = {"prompt": "Q", "answer": "A"}
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "X"}}}
USE = [Q, {"role": "assistant", "tool_calls": [CALL]}, said("tool", "7"), A]


def read(folder, rows, suffix=".jsonl", **options):
    path = folder / f"a{suffix}"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return list(read_examples(find_sources([str(path)]), **options))


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("row", "chat", "turns"),
    [
        (PAIR | {"system": "S"}, [SYSTEM, Q, A], [2]),
        ({"System_Prompt": "S", "question": "Q", "response": "A"}, [SYSTEM, Q, A], [2]),
        ({"context": "C", "question": "Q", "answer": "A"}, [said("user", "C\n\nQ"), A], [1]),
        ({"prompt": "Q", "input": "I", "completion": "A"}, [said("user", "Q\n\nI"), A], [1]),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, [Q, A], [1]),
        (PAIR | {"system": "S", "history": [["q", "a"]]}, [SYSTEM, *EARLIER, Q, A], [4]),
        ({"prompt": [*EARLIER, Q], "completion": [A]}, [*EARLIER, Q, A], [3]),
        ({"prompt": json.dumps([Q]), "completion": json.dumps([A])}, [Q, A], [1]),
        ({"prompt": "Q", "answer": json.dumps([A])}, [Q, said("assistant", json.dumps([A]))], [1]),
        ({"prompt": [Q], "completion": [A], "input": ""}, [Q, A], [1]),
        (
            {"conversations": shared(("human", "Q"), ("gpt", "A")), "system": "S"},
            [SYSTEM, Q, A],
            [2],
        ),
        (PAIR | {"instruction": "I"}, [said("user", "I\n\nQ"), A], [1]),
        ({"instruction": "I", "prompt": "Q", "output": "A"}, [said("user", "I\n\nQ"), A], [1]),
        ({"instruction": "I", "query": "Q", "response": "A"}, [said("user", "I\n\nQ"), A], [1]),
        ({"instruction": "Q", "prompt": "Asked: Q. Said: A", "output": "A"}, [Q, A], [1]),
        ({"messages": [said("system", None), Q, A]}, [Q, A], [1]),
        ({"prompt": [said("system", None), Q], "completion": [A]}, [Q, A], [1]),
        ({"messages": [Q, A, said("user", "")]}, [Q, A], [1]),
        ({"messages": [*EARLIER, Q, A, Q]}, [*EARLIER, Q, A], [1, 3]),
        ({"messages": [Q, A | {"weight": 0}, Q, A | {"weight": 1}]}, [Q, A, Q, A], [3]),
        ({"messages": [Q | {"masked": True}, A, Q, A | {"masked": True}]}, [Q, A], [1]),
        ({"messages": [Q, A | {"train": False}, Q, A | {"training": True}]}, [Q, A, Q, A], [3]),
        (
            {
                "messages": [
                    said(m["role"], [{"type": "text", "text": m["content"]}]) for m in (Q, A)
                ]
            },
            [Q, A],
            [1],
        ),
    ],
)
def test_layouts(tmp_path, suffix, row, chat, turns):
    [example] = read(tmp_path, [row], suffix)
    assert (example.messages, answer_turns(example)) == (chat, turns)


def test_each_spelling_of_tools_gives_the_same_example(tmp_path):
    older = {"name": "tide", "arguments": '{"port":"X"}'}
    turns = ("human", "Q"), ("function_call", json.dumps(older)), ("observation", "7"), ("gpt", "A")
    rows = [
        {"messages": USE, "tools": [TOOL]},
        {"messages": json.dumps(USE), "tools": json.dumps([TOOL])},
        {"conversations": shared(*turns), "tools": json.dumps([FUNCTION])},
        {
            "messages": [Q, said("assistant", None, function_call=older), said("function", 7), A],
            "functions": [FUNCTION],
        },
    ]
    found = [(example.messages, example.variables) for example in read(tmp_path, rows)]
    assert found == [(USE, {"tools": [TOOL]})] * len(rows)


@pytest.mark.parametrize(("suffix", "port"), [(".jsonl", {"port": None}), (".parquet", {})])
def test_only_a_table_s_nulls_are_padding(tmp_path, suffix, port):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [Q, said("assistant", "", tool_calls=[call])]}

    examples = read(tmp_path, [row(port="X"), row(dice=2, port=None)], suffix)
    calls = [example.messages[1]["tool_calls"][0]["function"] for example in examples]
    assert [call["arguments"] for call in calls] == [{"port": "X"}, {"dice": 2, **port}]


def test_a_table_may_join_layouts(tmp_path):
    rows = [PAIR, {"messages": [Q, A]}, {"instruction": "Q", "output": "A"}]
    assert [example.messages for example in read(tmp_path, rows, ".parquet")] == [[Q, A]] * 3


def test_rows_that_are_empty_or_unwanted_are_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "loopjax")
    rows = [
        PAIR | {"label": True, "id": 1},
        PAIR | {"label": 0, "source": "web"},
        PAIR | {"answer": float("nan")},
        PAIR | {"label": False},
        PAIR | {"weight": 0},
        {"prompt": "Q", "completion": "A", "label": 0},
        {"messages": [Q, A | {"weight": 0}]},
    ]
    examples = read(tmp_path, rows, left_out=(left_out := set()))
    assert [example.place[-1] for example in examples] == ["1", "2"]
    assert left_out == {"id", "source", "label"}
    assert "Skipped 1 empty" in caplog.text and "Skipped 4 row(s)" in caplog.text
    assert f"See {examples[0].place[:-1]}3." in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [said("user", [{"type": "image_url", "image_url": {}}]), A]}, "is not text"),
        (PAIR | {"images": ["a.png"]}, "reads only text"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "whole or not at all"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "whole or not at all"),
        ({"messages": [Q | {"train": True}, A]}, "'user' is marked for training"),
        ({"messages": [Q, {"role": "assistant", "text": "A"}]}, "needs a role and its content"),
        ({"messages": str([Q, A])}, "json.dumps .* Parquet"),
        ({"prompt": str([Q]), "completion": str([A])}, "json.dumps .* Parquet"),
        (PAIR | {"instruction": "Be brief", "prompt": json.dumps([Q])}, "cannot be joined"),
        ({"messages": [SYSTEM, Q, A], "system": "Other"}, "another system message"),
        (PAIR | {"history": ["q"]}, "'history' must be"),
        (PAIR | {"tools": "a clock"}, "'tools' must be JSON"),
        (PAIR | {"chat_template_kwargs": {"chat_template": "x"}}, "may not set 'chat_template'"),
        (
            {"messages": [Q, said("assistant", "", function_call={"name": "f", "arguments": "{"})]},
            "'arguments' must be JSON",
        ),
    ],
)
def test_what_cannot_be_obeyed_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read(tmp_path, [PAIR, row])


def test_a_benchmark_s_question_is_found_outside_the_contents(tmp_path):
    question = "How many tides does the port of Saint-Malo have in a week of spring, all told?"
    call = {"name": "search", "arguments": {"query": question}}
    rows = [
        {"messages": [Q, A | {"reasoning_content": question}]},
        {"messages": [Q, A | {"tool_calls": [call]}]},
        PAIR | {"documents": [{"text": question}]},
        PAIR,
    ]
    found = holding_scored_text(read(tmp_path, rows), Scored(questions=[question]))
    assert found.tolist() == [True, True, True, False]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_chat_with_an_empty_message_is_skipped_and_counted(tmp_path, caplog, suffix):
    caplog.set_level(logging.INFO, "loopjax")
    nothings = ["", " ", None, float("nan") if suffix == ".jsonl" else None]
    empty = [[Q, said("assistant", x)] for x in nothings] + [[said("user", x), A] for x in nothings]
    empty += [[Q, said("assistant", ""), Q, A]]
    silent_tool = [*USE[:2], said("tool", ""), A]
    kept = [[Q, A], USE[:2], silent_tool]
    examples = read(tmp_path, [{"messages": chat} for chat in empty + kept], suffix)
    assert [example.messages for example in examples] == kept
    assert "Skipped 9 empty" in caplog.text
    first = "; ".join(examples[0].place.replace(" 10", f" {n}") for n in range(1, 6))
    assert f"The first are {first}." in caplog.text


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("column", "texts"), [([6.0, None, -7.0], ["6", "-7"]), ([6.0, None, 2.5], ["6.0", "2.5"])]
)
def test_integers_that_were_stored_as_floats_are_whole(tmp_path, suffix, column, texts):
    examples = read(tmp_path, [PAIR | {"answer": x} for x in column], suffix)
    assert [example.messages[1]["content"] for example in examples] == texts


@pytest.mark.parametrize(
    ("cells", "texts", "are_numbers"),
    [
        (["1.0", "", "-12.0"], ["1", "-12"], True),
        (["2.5", "3", "4.0"], ["2.5", "3", "4.0"], True),
        (["110", "10"], ["110", "10"], False),
        (["3.9", "3.10"], ["3.9", "3.10"], False),
        (["1.0", "007"], ["1.0", "007"], False),
        (["1.0", "none"], ["1.0", "none"], False),
    ],
)
def test_a_csv_column_of_decimals_holds_numbers(tmp_path, cells, texts, are_numbers):
    (path := tmp_path / "a.csv").write_text("Prompt,Answer\n" + "".join(f"Q,{x}\n" for x in cells))
    examples = list(read_examples(find_sources(str(path)), "text"))
    assert [example.messages[1]["content"] for example in examples] == texts
    assert {example.is_number for example in examples} == {are_numbers}


@pytest.mark.parametrize(
    "table",
    [
        {"prompt": {"0": "Q"}, "answer": {"0": "A"}},
        {"columns": ["prompt", "answer"], "index": [0], "data": [["Q", "A"]]},
    ],
)
def test_a_table_in_one_object_is_told_how_to_be_saved(tmp_path, table):
    with pytest.raises(UserError, match='orient="records"'):
        read(tmp_path, [table], ".json")
