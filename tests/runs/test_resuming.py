"""A run that goes on is its saved config plus the keys that are set now, on the same inputs."""

import json
import os
import shutil
import string
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.config.run import parse_config
from loopjax.runs.best import contests_of, ranking
from loopjax.runs.checkpoints import saved_steps
from loopjax.runs.folder import RunFolder
from loopjax.runs.resumed import config_for

pytestmark = pytest.mark.interpreted

# Every test here shares these, and so two compiled steps: of 4 steps in all, and of 6.
BEGUN = {
    "data.train": "train.txt",
    "data.valid": "valid.txt",
    "optimizer.average_decay": 0.9,
    "optimizer.learning_rate": 0.02,
    "train.steps": 4,
    "train.validate_every": 1,
    "train.keep_checkpoints": None,
    "train.keep_best": "valid/averaged/loss",
}
LONGER = {"train.steps": 6}


def write(name, word, count=200):
    Path(name).write_text("".join(f"{word} {n * n}\n" for n in range(count)))


def logits(model):
    return np.asarray(model([[1, 2, 3]]).logits)


@pytest.fixture(scope="module")
def project(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("train.txt", "train")
        write("valid.txt", "valid", 10)
        loopjax.train("lm:smoke", "run", small_run | BEGUN)
    return folder


@pytest.fixture
def run(project, tmp_path, monkeypatch):
    """A finished run with its data, as if it had been made in the working directory."""
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    folder = RunFolder("run")
    folder.write_record(folder.record() | {"directory": str(Path.cwd())})
    return folder


def test_what_is_not_set_now_stays_as_it_was_saved(run, monkeypatch):
    def resumed(config, overrides):
        return parse_config(config_for(run, config, overrides))

    saved = resumed(None, {})
    assert (saved.train.steps, saved.model.width, saved.optimizer.learning_rate) == (4, 16, 0.02)
    for config in ("lm:smoke", loopjax.load_config("lm:smoke")):
        assert resumed(config, {}).train.steps == 10  # It has finished, short of the recipe's.
    shutil.rmtree(run.checkpoints / "4")
    for config in ("lm:smoke", loopjax.load_config("lm:smoke")):
        assert resumed(config, {}) == saved
    # The recipe may since have changed.
    monkeypatch.setattr("loopjax_configs.lm.SHARED", {"model.injection": "adapter"})
    assert resumed("lm:smoke", {}) == saved
    assert resumed("lm:smoke", {"optimizer.learning_rate": 1e-3}).optimizer.learning_rate == 1e-3
    assigned = loopjax.load_config("lm:smoke")
    assigned.train.keep_checkpoints = 3  # its default
    assert resumed(assigned, {}).train.keep_checkpoints == 3


def test_an_extended_run_keeps_its_checkpoints_and_opens_from_elsewhere(run, tmp_path, monkeypatch):
    before = loopjax.read_metrics(run.path)
    monkeypatch.chdir(tmp_path)
    write("train.txt", "a namesake")
    loopjax.train("lm:smoke", run.path, LONGER)
    run = RunFolder(run.path)
    assert saved_steps(run.checkpoints) == [1, 2, 3, 4, 5, 6]
    assert run.record()["config"]["data"]["train"] == "train.txt"
    rows = loopjax.read_metrics(run.path)
    assert rows[:4] == before
    assert run.best().step == min(rows, key=lambda row: row["valid/averaged/loss"])["step"]


def test_a_project_that_has_moved_finds_its_data(run, tmp_path, monkeypatch):
    moved = Path.cwd().rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    config = config_for(RunFolder("moved/run"), None, {})
    assert config.data.train == (str(moved / "train.txt"),)


def test_the_best_step_has_the_weights_that_earned_its_score(run):
    best = logits(loopjax.load("run", step="best"))
    np.testing.assert_array_equal(best, logits(loopjax.load("run", step=4, averaged=True)))
    assert np.abs(best - logits(loopjax.load("run", step=4))).max() > 1e-3


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (
            "lm:smoke",
            {"optimizer.learning_rate": 0.1, "train.steps": 4},
            "has finished its 4 steps",
        ),
        (None, {"train.keep_best": "valid/loss"}, "has finished its 4 steps"),
        (None, {"data.valid": "other.txt"}, "has finished its 4 steps"),
        ("lm:tiny", {}, "holds a different run"),
        ("mor:smoke", {}, "holds a different run"),
        (None, LONGER | {"objective.kind": "prior"}, "holds a different run"),
        (None, LONGER | {"data.tokenizer": "bpe:260"}, "another tokenizer|smaller than"),
        (None, LONGER | {"data.train": "other.txt"}, "different data.*init.source"),
        (None, LONGER | {"train.profile_steps": 2}, "has been taken"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_changed(run, config, overrides, message):
    write("other.txt", "other", 50)
    record = run.record_file.read_bytes()
    with pytest.raises(UserError, match=message):
        loopjax.train(config, "run", overrides)
    assert run.record_file.read_bytes() == record and run.newest_step() == 4


def test_a_finished_run_is_returned_whatever_its_data_is_called(run):
    Path("train.txt").rename("renamed.txt")
    model = loopjax.train(None, "run", {"data.train": "renamed.txt", "model.remat": "none"})
    np.testing.assert_allclose(logits(model), logits(loopjax.load("run")), atol=1e-6)
    assert config_for(RunFolder("run"), None, {}).data.train == "renamed.txt"


def test_scores_on_other_validation_data_are_never_compared(run):
    Path("valid.txt").write_text(string.ascii_uppercase + string.punctuation)
    with pytest.raises(UserError, match=r"content of data\.valid has changed"):
        loopjax.train(None, "run", LONGER)
    Path("valid.txt").rename("harder.txt")
    loopjax.train(None, "run", LONGER | {"data.valid": "harder.txt"})
    run = RunFolder("run")
    scores = [row["valid/averaged/loss"] for row in loopjax.read_metrics("run")]
    assert min(scores[:4]) < min(scores[4:])  # So a comparison would choose an earlier step.
    assert run.best().step == 5 + np.argmin(scores[4:])
    assert ranking(run.path, contests_of(run.record())[1])[0] == 1 + np.argmin(scores[:4])


def test_a_new_limit_deletes_no_checkpoint_that_was_kept(run):
    loopjax.train(None, "run", LONGER | {"train.keep_checkpoints": 1})
    assert saved_steps(run.checkpoints) == sorted({1, 2, 3, 4, 6, run.best().step})


def test_rows_that_are_trained_again_are_set_aside(run):
    before = loopjax.read_metrics("run")
    shutil.rmtree(run.checkpoints / "4")
    loopjax.train(workdir="run")
    assert json.loads(Path("run/metrics.superseded.jsonl").read_text()) == before[3]
    assert loopjax.read_metrics("run")[3]["loss"] == before[3]["loss"]


def test_a_finished_run_without_checkpoints_keeps_its_metrics(run, small_run):
    shutil.rmtree(run.checkpoints)
    with pytest.raises(UserError, match="metrics of a finished run"):
        loopjax.train("lm:smoke", "run", small_run | BEGUN | {"seed": 1})
    assert len(loopjax.read_metrics("run")) == 4


def test_loading_checks_the_tokenizer_and_not_the_data(run):
    Path("train.txt").unlink()
    loopjax.load("run")
    spec = json.loads(Path("run/tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("run/tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(UserError, match="not the one that its model was trained with"):
        loopjax.load("run")


def test_a_folder_with_no_run_needs_a_config(tmp_path):
    with pytest.raises(UserError, match="holds no run to resume"):
        loopjax.train(workdir=tmp_path)


def test_a_folder_cannot_name_a_file_to_run(run):
    Path("evil.py").write_text("open('ran', 'w')\ndef get_config(): ...")
    record = run.record() | {"recipe": "evil.py"}
    record["config"]["model"]["cell"] = {"python": "Cell"}
    run.write_record(record)
    for opening in (lambda: loopjax.load("run"), lambda: loopjax.train(workdir="run")):
        with pytest.raises(UserError, match="not the name of a shipped config"):
            opening()
    assert not Path("ran").exists()


def test_only_an_edited_line_of_ones_own_config_undoes_an_override(run):
    def rate(own):
        config = loopjax.load_config("lm:smoke", {"optimizer.learning_rate": own})
        return config_for(run, config, {}).optimizer.learning_rate

    run.write_record(run.record() | {"named": {"optimizer.learning_rate": 0.01}})
    assert (rate(0.01), rate(0.03)) == (0.02, 0.03)


def test_a_config_file_is_read_as_it_is_now(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for seed in (1, 2):
        (tmp_path / "mine.py").write_text(f"def get_config():\n    return {{'seed': {seed}}}\n")
        os.utime(tmp_path / "mine.py", (0, 0))
        assert loopjax.load_config(tmp_path / "mine.py").seed == seed
