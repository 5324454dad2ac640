import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopjax
from loopjax.config.run import parse_config
from loopjax.data.config import DataConfig
from loopjax.data.turns import Marked
from loopjax.planning.inputs import planned_run
from loopjax.runs.folder import RunFolder
from loopjax.tasks.answers import AnswerData, packed
from loopjax.training.objectives.last_loop import last_loop_terms
from loopjax.training.start import start_from
from loopjax.training.tasks import make_task

pytestmark = pytest.mark.interpreted

LLAMA3 = Path(__file__).parents[1] / "pretrained" / "folders" / "llama3"
PAIRS = [{"prompt": f'{n}, "and"\né {n}=', "answer": str(2 * n)} for n in range(5)]
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ("system", "user", "assistant", "user", "assistant"),
        ("Be brief", "Hi", "Yes", "More", "No"),
        strict=True,
    )
]
CHATS = [{"messages": CHAT}, {"messages": CHAT[1:3]}]


def saved(path, rows):
    if path.suffix in (".csv", ".tsv"):  # As a spreadsheet saves it.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerow(name.title() for name in rows[0])
            for row in rows:
                writer.writerow(x if isinstance(x, str) else json.dumps(x) for x in row.values())
    elif path.suffix in (".parquet", ".arrow"):
        write = {".parquet": pyarrow.parquet.write_table, ".arrow": pyarrow.feather.write_feather}
        write[path.suffix](pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return str(path)


def task(path, length=100, **keys):
    return AnswerData(DataConfig(train=path, **keys), length=length, batch_size=2, seed=0)


@pytest.mark.parametrize("suffix", [".json", ".csv", ".tsv", ".parquet", ".arrow"])
@pytest.mark.parametrize("rows", [PAIRS, CHATS], ids=["pairs", "chats"])
def test_every_format_gives_the_same_examples(tmp_path, suffix, rows):
    clean, other = (saved(tmp_path / f"a{end}", rows) for end in (".jsonl", suffix))
    assert len({task(path, tokenizer=str(LLAMA3)).fingerprint for path in (clean, other)}) == 1


def test_usual_fields_are_found_and_others_can_be_named(tmp_path):
    def digest(row, **keys):
        return task(saved(tmp_path / "a.jsonl", [row]), **keys).fingerprint

    plain = digest({"prompt": "Add\n\n1 2", "answer": "3"})
    assert digest({"instruction": "Add", "input": "1 2", "output": 3}) == plain
    assert digest({"a": "Add\n\n1 2", "b": "3"}, field="a,b") == plain
    assert digest({"prompt": "Add\n\n1 ", "answer": "23"}) != plain


def test_packed_examples_have_the_loss_that_each_has_alone(tmp_path, random_model):
    rows = [{"prompt": "ab"[: 1 + n % 2] + "=", "answer": "xyz"[: 1 + n % 3]} for n in range(7)]
    path, model = saved(tmp_path / "a.jsonl", rows), random_model("gpt2")
    train = saved(tmp_path / "b.jsonl", PAIRS)
    [batch] = task(train, length=24, valid=path).validation_batches(2)
    total, count = last_loop_terms(model, batch, loopjax.Plan.fixed(1))["loss"]
    alone = []
    for row in rows:
        ids = [*(row["prompt"] + row["answer"]).encode(), model.tokenizer.end_of_text]
        scores = jax.nn.log_softmax(model([np.pad(ids, (0, 8 - len(ids)))]).logits[0])
        alone += [-scores[n - 1, ids[n]] for n in range(len(row["prompt"]), len(ids))]
    assert batch["segments"].max() > 2 and count == len(alone)
    np.testing.assert_allclose(total, sum(alone), rtol=1e-5)


@given(st.lists(st.integers(1, 12), max_size=40))
def test_packing_keeps_every_example_and_leaves_at_most_one_row_half_empty(sizes):
    rows = packed([Marked(np.full(n + 1, index), None) for index, n in enumerate(sizes)], 12)
    assert sorted(each.ids[0] for row in rows for each in row) == list(range(len(sizes)))
    filled = [sum(len(each.ids) - 1 for each in row) for row in rows]
    assert all(n <= 12 for n in filled) and sum(n <= 6 for n in filled) <= 1


def test_long_examples_are_counted_and_no_prompt_is_on_both_sides(tmp_path, caplog):
    rows = [
        {"prompt": f"{n % 50:02}=", "answer": "x" * (9 if n in (3, 4) else 1)} for n in range(100)
    ]
    data = task(saved(tmp_path / "a.jsonl", rows), length=4)
    assert "2 of the 100 examples are longer" in caplog.text
    assert "a.jsonl, line 4" in caplog.text and "train.length=12, all would fit" in caplog.text

    def prompts(batches):
        return {
            bytes(row[:2].tolist()) for batch in batches for row in batch["inputs"] if row.any()
        }

    trained, held = prompts(map(data.batch, range(49))), prompts(data.validation_batches(2))
    assert (len(trained), len(held), len(trained | held)) == (48, 2, 50)


def source_with_context(folder, context):
    shutil.copytree(LLAMA3, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    return str(folder)


@pytest.mark.parametrize(
    ("context", "size", "length"),
    [(131072, 1, 512), (131072, 600, 640), (630, 600, 630), (64, 1, 64)],
)
def test_rows_are_as_long_as_the_examples_need(tmp_path, context, size, length):
    rows = [{"prompt": "1", "answer": "~" * size}, {"prompt": "2", "answer": "~"}]
    keys = {"init.source": source_with_context(tmp_path / "source", context)}
    keys |= {"data.train": saved(tmp_path / "a.jsonl", rows)}
    run, start = start_from(parse_config(loopjax.load_config("finetune:answers", keys)), None)
    run, data = make_task(run, RunFolder(tmp_path / "run"), start.tokenizer)
    assert run.train.length == length == data.batch(0)["inputs"].shape[1]
    assert max(len(each.ids) for row in data._rows for each in row) > size
    assert planned_run("finetune:answers", keys)[1]["inputs"].shape == (4, length)


def test_what_the_model_cannot_hold_is_left_out_only_on_request(tmp_path, caplog):
    caplog.set_level("INFO", "loopjax")
    rows = [{"id": n, "prompt": f"{n}=", "answer": "x" * (30 if n == 2 else 1)} for n in range(4)]
    keys = {"task.kind": "answers", "model.context": 16}
    keys |= {"data.train": saved(tmp_path / "a.jsonl", rows[1:])}
    keys |= {"data.valid": saved(tmp_path / "b.jsonl", rows[:1])}

    def made(keys):
        config = parse_config(loopjax.load_config("lm:smoke", keys))
        return make_task(config, RunFolder(tmp_path / "run"), None)[1]

    with pytest.raises(loopjax.UserError, match=r"context of 16.*line 2.*set train\.length=16"):
        made(keys)
    [batch] = made(keys | {"train.length": 16}).validation_batches(1)
    assert batch["too_long_to_train"] == 1 and "too_long" not in batch
    assert caplog.text.count("not read, and are left out: id.") == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}', "neither `messages` nor.*text.*data.field"),
        ("a.jsonl", json.dumps(CHATS[0]), "line 1 is a chat, and the model has no chat template"),
        ("a.jsonl", '{"messages": [{"role": "Bo", "content": ""}]}', "line 1.*no answer.*Bo"),
        ("a.jsonl", '{"prompt": "a", "answer": ["b"]}', "line 1.*'answer' is of type list"),
        ("a.csv", "prompt;answer\na;b\n", "divided by semicolons"),
        ("a.csv", "messages\nHello\n", "line 2: 'messages' must be JSON"),
        ("a.txt", "a b", "read as plain text"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(loopjax.UserError, match=message):
        task(str(tmp_path / name))


def test_questions_that_the_model_cannot_read_stop_a_run_before_it_trains(tmp_path, small_run):
    tasks = {"eval.tasks": f"answers={saved(tmp_path / 'a.jsonl', CHATS)}"}
    with pytest.raises(loopjax.UserError, match="no chat template"):
        loopjax.train("lm:smoke", tmp_path / "run", small_run | tasks)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_a_tiny_model_learns_its_answers_and_they_are_saved(tmp_path, small_run):
    def rows(openings):
        return [{"prompt": f"{x}{n}=", "answer": "abc"[n] * 2} for x in openings for n in range(3)]

    # The answer follows from the digit, and the held-out prompts open with another pair of letters.
    train = saved(tmp_path / "train.jsonl", rows([a + b for a in "pqrs" for b in "pqrs"][1:]))
    path = saved(tmp_path / "a.jsonl", rows(["pp"]))
    valid = saved(tmp_path / "valid.jsonl", rows(["pp", "p" * 20]))
    overrides = small_run | {"task.kind": "answers", "data.train": train, "data.valid": valid}
    overrides |= {"train.length": 16}
    overrides |= {"train.steps": 60, "optimizer.learning_rate": 0.03, "train.validate_every": 30}
    model = loopjax.train(
        "lm:smoke", tmp_path / "run", overrides | {"eval.tasks": f"answers={path}"}
    )
    last = loopjax.read_metrics(tmp_path / "run")[-1]
    assert last["eval/answers/exact_match"] == 1 == 3 * last["eval/answers/commonest_answer"]
    assert last["valid/too_long"] == 3
    assert loopjax.generate(model, ["pp1="], 8) == ["bb"]
    lines = (tmp_path / "run/outputs/step_60.jsonl").read_text().splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["aa", "bb", "cc"]
