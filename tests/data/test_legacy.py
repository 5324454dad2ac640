"""Runs and studies that began before `data.format` go on with the tokens that they had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax.config.run import parse_config
from loopjax.data.config import DataConfig
from loopjax.data.prepare import prepare_sources
from loopjax.data.sources import find_sources
from loopjax.errors import UserError
from loopjax.runs.folder import RunFolder
from loopjax.tasks.text import TextData
from loopjax.training.opening import _digests, _make_task

RELEASED = Path(__file__).parents[1] / "released" / "703d8b1"
TEXT = (RELEASED / "text.txt").read_text()


@pytest.fixture(autouse=True)
def in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def as_if_trained_with(run, **data):
    """The stored run's config. Any file that holds TEXT gave the release the same tokens."""
    record = json.loads(Path(run, "config.json").read_text())
    record["config"]["data"] |= data
    Path(run, "config.json").write_text(json.dumps(record))
    return record["config"]


def resume(config, run="adamw"):
    """Opens the data and updates the record, as training does before it compiles."""
    folder = RunFolder(run)
    settled, task = _make_task(parse_config(config), folder, None)
    folder.adopt(settled, _digests(task))
    return folder.record()["config"]["data"]["format"], task


def test_a_run_on_a_csv_file_goes_on_to_the_released_losses():
    Path("text.txt").rename("text.csv")
    loopjax.train(as_if_trained_with("adamw", train="text.csv"), "adamw")
    expected = json.loads(Path("expected.json").read_text())["adamw"]["next_rows"]
    losses = [row["loss"] for row in loopjax.read_metrics("adamw")[3:]]
    assert losses == pytest.approx([row["loss"] for row in expected], 1e-4)


@pytest.mark.parametrize(
    ("file", "data", "format"),
    [
        ("a.txt", {"train": "a.txt"}, ""),
        ("a.txt", {"train": "a.txt", "field": "body"}, "legacy"),
        ("a.jsonl.00", {"train": "a.jsonl.00"}, "legacy"),
        ("d/test.txt", {"train": "d"}, "legacy"),
        ("d/README.md", {"train": "d"}, "legacy"),
    ],
)
def test_a_run_resumes_again_and_again_and_after_its_data_moves(file, data, format):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(TEXT)
    config = as_if_trained_with("adamw", **data)
    assert resume(config)[0] == format
    shutil.rmtree("adamw/data")
    assert resume(config)[0] == format
    config["data"]["train"] = str(Path(data["train"]).resolve())
    assert resume(config)[0] == format
    if format:
        with pytest.raises(UserError):
            resume(config, "new")


def test_validation_keeps_every_split_that_it_had():
    Path("d").mkdir()
    for name in ("test", "valid"):
        Path(f"d/{name}.txt").write_text(name)
    as_if_trained_with("adamw", valid="d")

    def validated(run):
        config = DataConfig("text.txt", valid="d")
        text = TextData(config, length=16, batch_size=1, seed=0, cache=Path(run, "data"))
        [batch] = text.validation_batches(1)
        return batch["targets"][batch["weights"] > 0].tolist()

    assert validated("adamw") == [*b"test", 256, *b"valid", 256]
    assert validated("new") == [*b"valid", 256]


def test_a_run_keeps_a_shard_that_is_shorter_than_its_header_says():
    header = np.array([20240520, 1, 10**8] + [0] * 253, "<i4")
    Path("a.bin").write_bytes(header.tobytes() + np.array([*TEXT.encode(), 256], "<u2").tobytes())
    assert resume(as_if_trained_with("adamw", train="a.bin"))[0] == "legacy"


def test_a_run_may_move_to_a_new_format_but_not_to_other_text():
    config = as_if_trained_with("adamw")
    Path("other.csv").write_text(f'text\n"{TEXT}."')
    Path("same.csv").write_text(f'text\n"{TEXT}"')
    with pytest.raises(UserError, match="trained on different data"):
        resume(config | {"data": {"train": "other.csv"}})
    assert resume(config | {"data": {"train": "same.csv"}})[0] == ""


def test_a_studys_remaining_runs_read_as_its_first_did():
    Path("text.txt").rename("text.csv")
    config = as_if_trained_with("study/runs/two/seed_0", train="text.csv")
    (waiting := Path("study/runs/two/seed_1")).mkdir()
    (waiting / "result.json").write_text("{}")
    first = RunFolder("study/runs/two/seed_0").record()["data_fingerprint"]
    assert resume(config, waiting)[1].fingerprint == first


def test_preparing_again_keeps_a_store_only_if_it_would_be_the_same():
    Path("a.csv").write_text("text\nx\n")
    old = prepare_sources(find_sources("a.csv", format="legacy"), Path("out"), "bytes", "text", "")
    assert old.tokens.tolist() == [*b"text\nx\n", 256]
    assert loopjax.prepare("a.csv", "out").tokens.tolist() == [*b"x", 256]
