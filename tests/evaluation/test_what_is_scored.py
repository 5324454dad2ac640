"""Which split and which fields a task reads, and the digests that identify them. No model runs."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from loopjax import ModelConfig, UserError
from loopjax.analysis.diagnosis.examples import of_text
from loopjax.data.config import DataConfig
from loopjax.data.splits import choose_split
from loopjax.evaluation.puzzles import puzzle_sources, puzzles_in
from loopjax.evaluation.tasks import read_tasks, scored_digests
from loopjax.tasks.puzzles import PUZZLES


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def repository(*names):
    """Every text of a file starts with the file's name."""
    for name in names:
        texts = (f"{name} {number}" for number in range(3))
        write(f"repo/{name}.jsonl", *({"text": t, "question": t, "answer": "a"} for t in texts))


def read(task, path, shots=None, examples=(), **data):
    """The texts, or the prompts with their examples."""
    [found] = read_tasks({task: path}, None, shots, examples, None, None, DataConfig(**data))
    if found.text:
        return found.text.documents(None, 0)
    if questions := found.questions:
        pairs = zip(questions.shots, questions.items, strict=True)
        texts = [" ".join(e.messages[0]["content"] for e in (*own, item)) for own, item in pairs]
    else:
        texts = [item.requests[0].context for item in found.benchmarks[0].items]
    for words in ("Question:", "Answer: a", "Answer:"):
        texts = [text.replace(words, "") for text in texts]
    return [" ".join(text.split()) for text in texts]


TASKS = pytest.mark.parametrize("task", ["text", "answers", "gsm8k", "gsm8k_answers"])


@TASKS
@pytest.mark.parametrize(
    ("files", "path", "scored"),
    [
        (["train", "validation", "test"], "repo", ["validation"]),
        (["train", "test"], "repo", ["test"]),
        (["train/a", "dev/a"], "repo", ["dev/a"]),
        (["00", "val", "test"], "repo", ["val"]),
        (["train", "test-0", "test-1"], "repo", ["test-0", "test-1"]),
        (["train", "val", "test"], "repo/*.jsonl", ["val"]),
        (["train/a", "test/a"], "repo/*/a.jsonl", ["test/a"]),
        (["train", "val", "test"], "repo/t[er]*", ["test"]),
        (["train", "val", "test"], "repo/train*", ["train"]),
        (["train", "val", "test"], "repo/train.jsonl", ["train"]),
        (["train", "val", "test"], "repo@train", ["train"]),
        (["train", "val", "test"], "repo@test", ["test"]),
    ],
)
def test_a_held_out_split_is_scored_unless_another_is_named(task, files, path, scored):
    repository(*files)
    assert read(task, path) == [f"{name} {number}" for name in scored for number in range(3)]


@TASKS
def test_the_split_is_announced(task, caplog):
    repository("train", "test")
    read(task, "repo")
    assert "the split test of repo" in caplog.text


@TASKS
@pytest.mark.parametrize(("files", "path"), [(["train"], "repo"), (["train", "more"], "repo/*")])
def test_training_data_alone_is_refused(task, files, path):
    repository(*files)
    with pytest.raises(UserError, match="no single held-out split"):
        read(task, path)


def test_splits_with_longer_names():
    assert choose_split("d", {"train_sft": [], "test_sft": []}, "", "scoring") == "test_sft"
    with pytest.raises(UserError, match="d@SPLIT"):
        choose_split("d", {"validation_a": [], "validation_b": [], "test": []}, "", "scoring")


def test_variants_of_a_benchmark_are_not_mixed():
    repository("main/test", "socratic/test", "main/train")
    for path in ("repo", "repo/*"):
        with pytest.raises(UserError, match="one file from it"):
            read("gsm8k", path)


@pytest.mark.parametrize("task", ["answers", "gsm8k", "gsm8k_answers"])
@pytest.mark.parametrize(
    ("path", "examples"),
    [("repo", ""), ("repo@test", ""), ("repo/test.jsonl", "repo"), ("repo/test.jsonl", "repo/*")],
)
def test_examples_from_a_folder_are_of_its_training_split(task, path, examples):
    repository("train", "test")
    prompts = read(task, path, 2, {task: examples} if examples else ())
    assert [prompt.split()[::2] for prompt in prompts] == [["train", "train", "test"]] * 3


def test_a_diagnosis_reads_a_held_out_split(random_model):
    repository("train", "test")
    rows = of_text(random_model("ouro"), "repo", 32).rows()
    ids = [token for row in rows for token in row["targets"][row["live"]].tolist() if token < 256]
    assert bytes(ids) == b"test 0test 1test 2"


def test_puzzles_are_read_from_a_held_out_split():
    write("repo/train.jsonl", {"input": [1], "output": [1]})
    write("repo/test.jsonl", {"input": [2], "output": [2]})
    model = SimpleNamespace(config=ModelConfig(vocab_size=32, context=4), check=lambda *_: None)
    for path in ("repo", "repo/*"):
        task = PUZZLES["pairs"]()
        [place] = puzzles_in(model, task, puzzle_sources(task, path), None, None).places
        assert place.startswith("repo/test.jsonl")


CHAT = [{"role": "user", "content": "chat"}, {"role": "assistant", "content": "a"}]
ROW = {"text": "text", "body": "body", "prompt": "prompt", "answer": "a", "talk": CHAT}


@pytest.mark.parametrize(
    ("field", "text", "prompt"),
    [
        ("body", "body", "prompt"),
        ("body,answer", "text", "body"),
        ("talk", "text", "chat"),
        ("absent", "text", "prompt"),
        ("absent,answer", "text", "prompt"),
    ],
)
def test_a_runs_field_is_read_by_the_tasks_that_it_suits(field, text, prompt):
    write("a.jsonl", ROW)
    assert read("text", "a.jsonl", field=field) == [text]
    assert read("answers", "a.jsonl", field=field) == [prompt]


def test_a_runs_format_and_separator_apply_where_they_suit_the_file():
    for name in ("own.txt", "same.txt", "unknown.rows"):
        write(name, ROW)
    Path("plain.md").write_text("one|two")
    data = {"train": "own.txt", "format": "jsonl", "field": "body", "separator": "|"}
    assert read("text", "same.txt,unknown.rows,plain.md", **data) == ["body", "body", "one", "two"]


@pytest.mark.parametrize("task", ["text", "answers", "gsm8k"])
def test_a_digest_follows_what_is_scored_and_not_where_it_lies(task):
    def digest(path, **options):
        [(key, value)] = scored_digests([f"{task}={path}"], DataConfig(), **options).items()
        assert key == f"{task}/0"
        return value

    repository("train", "test")
    Path("copy.jsonl.gz").write_bytes(gzip.compress(Path("repo/test.jsonl").read_bytes()))
    first, with_shots = digest("repo"), digest("repo", shots=3)
    assert first == digest(Path("copy.jsonl.gz").resolve()) != digest("repo@train")
    for name in ("train", "test"):
        path = Path(f"repo/{name}.jsonl")
        path.write_text(path.read_text().replace(f"{name} 2", f"{name}, edited"))
        assert (digest("repo") == first) == (name == "train")
        assert (digest("repo", shots=3) == with_shots) == ((task, name) == ("text", "train"))


def test_a_digest_tells_where_documents_end_and_which_field_is_read():
    write("a.jsonl", {"text": "ab", "body": "x"}, {"text": "c", "body": "y"})
    write("b.jsonl", {"text": "a"}, {"text": "bc"})
    both = scored_digests(["text=a.jsonl", "text=b.jsonl"], DataConfig())
    other = scored_digests(["text=a.jsonl"], DataConfig(field="body"))
    assert len({both["text/0"], both["text/1"], other["text/0"]}) == 3
