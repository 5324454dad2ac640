import json
import shutil

import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.layers.parameters import named_parameters
from loopjax.runs.folder import RunFolder
from loopjax.training import trainer

pytestmark = pytest.mark.interpreted

TRUNK = {"train.steps": 6, "train.checkpoint_every": 3, "train.keep_checkpoints": None}
TRUNK |= {"optimizer.schedule": "wsd", "optimizer.final_share": 1.0}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def untimed(run):
    return [row | {"tokens_per_second": 0} for row in loopjax.read_metrics(run)]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for letter in "abc":  # Each window of each text is like no other.
        (folder / letter).write_text("".join(f"{letter}{n} " for n in range(1000, 2000)))
    return {letter: str(folder / letter) for letter in "abc"}


@pytest.fixture(scope="module")
def seen():
    """Each row that has been trained on since the list was last cleared, as text."""
    rows, place = [], trainer.place_batch

    def noting(batch, *rest):
        rows.extend(bytes(row.clip(max=255).astype(np.uint8)) for row in batch["inputs"])
        return place(batch, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "place_batch", noting)
        yield rows


@pytest.fixture(scope="module")
def trunk(tmp_path_factory, small_run, texts, seen):
    folder = tmp_path_factory.mktemp("trunk")
    mixture = {"data.train": (texts["a"], texts["b"]), "data.weights": (3, 1)}
    model = loopjax.train("lm:smoke", folder, small_run | TRUNK | mixture)
    return folder, model, list(seen)


def test_a_branch_with_no_change_is_its_trunk_bit_for_bit_and_leaves_it_alone(trunk, tmp_path):
    folder, model, _ = trunk
    before = contents(folder)
    main(["branch", str(folder), "--step", "3", "--workdir", str(tmp_path)])
    ours = named_parameters(loopjax.load(tmp_path))
    for name, value in named_parameters(model).items():
        np.testing.assert_array_equal(ours[name], value, err_msg=name)
    assert untimed(tmp_path) == untimed(folder)
    assert contents(folder) == before
    origin = RunFolder(tmp_path).record()["branch"]
    assert (origin["run"], origin["step"]) == (str(folder), 3)

    results = loopjax.report_runs([folder, tmp_path], tmp_path / "report")
    assert f"It branched from {folder.name} at step 3" in results.article
    own = results.where(condition=tmp_path.name, metric="state_norm/loop_3")
    assert own.values() == [row["state_norm/loop_3"] for row in loopjax.read_metrics(tmp_path)]
    assert len(list((tmp_path / "report/figures").iterdir())) == 3
    loopjax.report_runs(folder, tmp_path / "report")
    with pytest.raises(UserError, match="named twice"):
        loopjax.report_runs([folder, folder], tmp_path / "report")
    with pytest.raises(UserError, match="give the runs as a list"):
        loopjax.report_runs(tmp_path, folder)


def test_a_cooldown_goes_on_in_the_data_and_lets_the_rate_fall(trunk, tmp_path, seen):
    folder, _, rows = trunk
    seen.clear()
    cooldown = {"train.steps": 7, "optimizer.decay_steps": 4, "optimizer.final_share": 0}
    with pytest.raises(UserError, match="has no steps to take"):
        loopjax.branch(folder, tmp_path, cooldown | {"train.steps": 6})
    with pytest.raises(UserError, match=r"Set train\.steps=7"):
        loopjax.branch(folder, tmp_path, cooldown | {"train.steps": 6}, step=3)
    with pytest.raises(UserError, match="before its new settings were saved"):
        loopjax.train(None, tmp_path)
    loopjax.branch(folder, tmp_path, cooldown, step=3)
    assert seen[:24] == rows[24:] and not set(seen) & set(rows[:24])
    rates = [row["learning_rate"] for row in loopjax.read_metrics(tmp_path)]
    assert rates[2:] == pytest.approx([1e-3, 1e-3, 0.75e-3, 0.5e-3, 0.25e-3])


def test_under_another_mixture_each_source_goes_on_from_its_own_place(trunk, tmp_path, texts, seen):
    folder, _, rows = trunk
    seen.clear()
    mixture = {"data.train": (texts["c"], texts["a"]), "data.weights": (1, 1), "train.steps": 5}
    loopjax.branch(folder, tmp_path, mixture, step=3)
    loopjax.train(None, tmp_path, {"train.steps": 6})
    assert sum(b"c" in row for row in seen) == 12
    assert [row for row in seen if b"a" in row] == [row for row in rows[24:] if b"a" in row][:12]

    seen.clear()  # A source that this branch dropped comes back in the next.
    again = {"data.train": (texts["a"], texts["b"]), "data.weights": (1, 1), "train.steps": 7}
    loopjax.branch(tmp_path, tmp_path / "again", again)
    assert [row for row in seen if b"b" in row] == [row for row in rows[24:] if b"b" in row][:4]

    joined = {"data.train": (texts["a"], texts["c"])}
    with pytest.raises(UserError, match="shares files with a source of the original run"):
        loopjax.branch(folder, tmp_path / "joined", joined, step=3)
    with pytest.raises(UserError, match="with another data mixture, use `loopjax branch`"):
        loopjax.train(None, tmp_path, {"data.weights": (1, 2), "train.steps": 7})


def test_a_branch_may_change_the_depth_but_not_the_model(trunk, tmp_path):
    with pytest.raises(UserError, match=r"A branch must keep .* model\.width was 16"):
        loopjax.branch(trunk[0], tmp_path, {"model.width": 32}, step=3)
    model = loopjax.branch(trunk[0], tmp_path, {"model.loops": 2, "train.steps": 4}, step=3)
    assert model.loops == 2
    assert [row["loops"] for row in loopjax.read_metrics(tmp_path)] == [3, 3, 3, 2]
    with pytest.raises(UserError, match="holds a different run"):
        loopjax.train(None, tmp_path, {"model.loops": 4, "train.steps": 5})
    with pytest.raises(UserError, match="already holds another run"):
        loopjax.branch(trunk[0], tmp_path, step=6)
    with pytest.raises(UserError, match="no checkpoint of step 4"):
        loopjax.branch(trunk[0], tmp_path / "other", step=4)


def test_a_trunk_that_was_trained_anew_in_the_same_place_is_another(trunk, tmp_path):
    middle, last = tmp_path / "middle", tmp_path / "last"
    loopjax.branch(trunk[0], middle, {"train.steps": 4}, step=3)
    loopjax.branch(middle, last)
    shutil.rmtree(middle)
    loopjax.branch(trunk[0], middle, {"train.steps": 4, "optimizer.learning_rate": 0.5}, step=3)
    with pytest.raises(UserError, match="did not begin from this checkpoint"):
        loopjax.branch(middle, last)


def test_a_branch_has_the_schedule_that_its_trunk_had_at_that_step(trunk, tmp_path):
    middle = tmp_path / "middle"
    loopjax.branch(trunk[0], middle, step=3)
    loopjax.train(None, middle, {"train.steps": 7, "optimizer.learning_rate": 0.5})
    loopjax.branch(middle, tmp_path / "last", step=3)
    assert untimed(tmp_path / "last") == untimed(trunk[0])
    assert json.loads((tmp_path / "last/config.json").read_text())["earlier_settings"] == []
