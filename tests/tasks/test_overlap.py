"""What is scored is never trained on, in every task that is generated or made of puzzles."""

import itertools
import json

import numpy as np
import pytest

from loopjax import UserError
from loopjax.data.config import DataConfig
from loopjax.tasks.arithmetic import ArithmeticTask
from loopjax.tasks.mano import ManoTask
from loopjax.tasks.parity import ParityTask
from loopjax.tasks.permutations import PermutationsTask
from loopjax.tasks.puzzles import ArcTask, MazeTask, PairsTask, SudokuTask
from loopjax_experiments.maze.task import MazeTask as MazeImages
from loopjax_experiments.maze.task import draw_mazes


def inputs_of(batches):
    rows = (row for b in batches for row in zip(b["inputs"], b["weights"], strict=True))
    return {inputs.tobytes() for inputs, weights in rows if weights.any()}


def trained(task, steps=4):
    return inputs_of(map(task.batch, range(steps)))


def reported(task):
    test = [task.test_rows(128)] if hasattr(task, "test_rows") else []
    return inputs_of([*task.validation_batches(50), *task.diagnosis_batches(64), *test])


# So small that every held-out example would soon be drawn.
SMALL = {
    "few permutations": lambda: PermutationsTask(256, 0, length=3),
    "more permutations": lambda: PermutationsTask(256, 0, length=6),
    "short arithmetic": lambda: ArithmeticTask(256, 0, length=4, valid_rows=64),
    "longer arithmetic": lambda: ArithmeticTask(256, 0, length=8, valid_rows=64),
    "mano": lambda: ManoTask(256, 0, difficulty=3, modulus=3, stage_steps=0),
    "parity": lambda: ParityTask(256, 0, difficulty=7, stage_steps=0),
    "mazes": lambda: MazeTask(256, 0, size=5, count=512),
    "few sudoku": lambda: SudokuTask(8192, 0, size=4, count=64),
    "many sudoku": lambda: SudokuTask(8192, 0, size=4, count=1024),
}


@pytest.mark.parametrize("make", SMALL.values(), ids=SMALL)
def test_training_a_search_and_the_report_share_no_example(make):
    task, search = make(), make()
    scored = reported(task)
    assert scored and not scored & trained(task)
    search.validate_apart()
    apart = inputs_of(search.validation_batches(50))
    assert apart and not apart & scored
    assert not (apart | scored) & trained(search)


@pytest.mark.parametrize("size", [5, 7])
def test_no_maze_of_the_study_is_trained_on_however_it_is_turned(size):
    task = MazeImages(512, 0, size, test_mazes=512)
    held = np.concatenate([b["inputs"] for b in (task.test_rows(512), *task.diagnosis_batches(64))])
    turned = (np.rot90(x, n) for maze in held for x in (maze, maze[::-1]) for n in range(4))
    assert not {maze.tobytes() for maze in turned} & trained(task, 2)
    assert task.held_out.left_out and task.fingerprint
    with pytest.raises(UserError, match=r"greater task\.test_mazes"):
        task.test_rows(513)


def test_only_the_draws_that_are_held_out_change_and_the_fingerprint_says_when_any_can():
    task, first = MazeImages(512, 0, 7, test_mazes=512), draw_mazes("train 0 3", 512, 7)
    changed = (task.batch(3)["inputs"] != first["inputs"]).any((1, 2, 3))
    assert 0 < changed.sum() == task.held_out.left_out < 20
    again = MazeImages(512, 0, 7, test_mazes=512).batch(3)
    np.testing.assert_array_equal(task.batch(3)["inputs"], again["inputs"])
    assert PermutationsTask(1, 0, length=12).fingerprint
    assert ArithmeticTask(1, 0, length=16).fingerprint
    assert PermutationsTask(1, 0).fingerprint == ArithmeticTask(1, 0).fingerprint == ""


@pytest.mark.parametrize(
    "make",
    [
        lambda: PermutationsTask(1, 0, length=1),
        lambda: MazeImages(1, 0, size=3),
        lambda: MazeTask(1, 0, size=3, count=64),
    ],
)
def test_a_task_too_small_to_hold_anything_out_is_refused_before_training(make):
    with pytest.raises(UserError, match=r"Raise task\.(length|size)"):
        _ = make().fingerprint


def test_a_split_that_no_question_falls_in_is_refused():
    class Constant(ParityTask):
        def question(self, draws, difficulty):
            return [5] * difficulty, 0

    with pytest.raises(UserError, match="Too few questions"):
        Constant(1, 0)


def files(folder, suffix, **contents):
    for key, text in contents.items():
        (folder / f"{key}.{suffix}").write_text(text)
    return DataConfig(**{key: str(folder / f"{key}.{suffix}") for key in contents})


SOLVED, OTHER = "1234341221434321", "1234341223414123"
SPARSE, UNLIKE, FULLER = "1200001000400020", "0004340020000100", "1200301000400020"


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 2), ({"reveal": 0.5}, 1), ({"reveal": 0.5, "symmetries": False}, 2)]
)
def test_a_small_sudoku_that_revealing_turns_into_a_held_out_one_is_left_out(
    tmp_path, options, kept
):
    relabelled = (grid.translate(str.maketrans("12", "21")) for grid in (FULLER, SOLVED))
    valid = " ".join("".join(np.reshape([*grid], (4, 4)).T.ravel()) for grid in relabelled)
    data = files(tmp_path, "txt", train=f"{SPARSE} {SOLVED}\n{UNLIKE} {OTHER}", valid=valid)
    task = SudokuTask(1, 0, data, size=4, **options)
    assert [part.size for part in task.parts] == [kept, 1]


def pair(given, answer):
    return {"input": given, "output": answer}


SHOWN = [pair([[n, 0]], [[0, n]]) for n in (1, 2)]
TEST = pair([[1, 2, 0], [3, 3, 3]], [[2], [1]])
TURNED = pair([[7, 4], [8, 4], [0, 4]], [[8, 7]])
FRESH = pair([[5, 5, 5]], [[6]])


@pytest.mark.parametrize(
    ("task", "views", "left_out"),
    [
        ({"train": SHOWN[::-1], "test": [TEST, FRESH]}, 1, 4),
        ({"train": SHOWN[:1], "test": [TEST, FRESH]}, 1, 1),
        ({"train": [TEST], "test": [FRESH]}, 1, 1),
        ({"train": SHOWN[:1], "test": [TURNED]}, 8, 1),
        ({"train": SHOWN[:1], "test": [TURNED]}, 1, 0),
    ],
)
def test_an_arc_test_is_left_out_wherever_it_recurs(tmp_path, task, views, left_out):
    valid = {"train": SHOWN, "test": [TEST]}
    data = files(tmp_path, "json", train=json.dumps(task), valid=json.dumps(valid))
    arc = ArcTask(1, 0, data, size=3, views=views)
    assert arc.parts[0].size == len(task["train"]) + len(task["test"]) + len(SHOWN) - left_out
    assert arc.model_sizes["identifiers"] == (1 if task["train"] == SHOWN[::-1] else 2) * views


def test_a_search_on_arc_validates_on_the_test_of_a_training_task(tmp_path):
    tasks = {
        "train": {"train": SHOWN[:1], "test": [FRESH]},
        "valid": {"train": SHOWN, "test": [TEST]},
    }
    data = files(tmp_path, "json", **{key: json.dumps(task) for key, task in tasks.items()})
    arc = ArcTask(1, 0, data, size=3, views=1)
    arc.validate_apart()
    training, apart = ([arc.written(x, x) for x in part.inputs] for part in arc.parts)
    assert apart == [FRESH["input"]] and training == [[[1, 0]], [[1, 0]], [[2, 0]]]


def test_fingerprints_tell_which_of_the_files_changed(tmp_path):
    def fingerprints(train, valid, seed=0):
        rows = ("\n".join(json.dumps(pair([n], [n])) for n in each) for each in (train, valid))
        data = files(tmp_path, "jsonl", **dict(zip(("train", "valid"), rows, strict=True)))
        task = PairsTask(1, seed, data)
        return task.fingerprint, task.valid_fingerprint, task.files_fingerprint

    first = fingerprints([1, 2], [3])
    others = [([1, 2], [3], 1), ([1, 4], [3]), ([1, 2], [4]), ([1, 2, 3], [3])]
    same = [np.equal(first, each).tolist() for each in itertools.starmap(fingerprints, others)]
    assert same == [[1, 1, 1], [0, 1, 0], [1, 0, 0], [1, 1, 0]]
