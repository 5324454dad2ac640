"""Kaggle's files, and the identifiers by which a model knows ARC's tasks."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax import ModelConfig, UserError
from loopjax.data.config import DataConfig
from loopjax.evaluation import puzzles as scoring
from loopjax.evaluation.submission import require_writable, write_submission
from loopjax.runs import migrations
from loopjax.tasks.puzzles import ArcTask
from loopjax.tasks.puzzles.arc_files import read_arc_tasks
from loopjax.tasks.puzzles.arc_identifiers import ArcIdentifiers


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(content))
    return name


def task(colour, tests=1):
    pairs = [{"input": [[n]], "output": [[colour, n]]} for n in range(2 + tests)]
    return {"train": pairs[:2], "test": pairs[2:]}


def reordered(task):
    return task | {"train": task["train"][::-1]}


def arc(train, valid=None, seed=0, views=1):
    return ArcTask(4, seed, DataConfig(train=train, valid=valid or ()), size=2, views=views)


def read(own, given):
    return own.read(scoring.puzzle_sources(own, given), ModelConfig())


def grids(own, rows):
    return [own.written(row, row) for row in rows]


@pytest.fixture
def kaggle():
    for split, colour in (("training", 4), ("evaluation", 5), ("test", 6)):
        own = task(colour, tests=2)
        solutions = [pair.pop("output") for pair in own["test"]]
        write(f"k/arc-agi_{split}_challenges.json", {split: own})
        if split != "test":
            write(f"k/arc-agi_{split}_solutions.json", {split: solutions})
    write("k/sample_submission.json", {"test": [{"attempt_1": [[0]], "attempt_2": [[0]]}]})


@pytest.mark.parametrize(
    "name",
    [
        "k",
        "k/*.json",
        "k/*_challenges.json",
        "k/arc-agi_{0}_*",
        "k/arc-agi_{0}_challenges.json",
        "k/arc-agi_{0}_solutions.json,k/arc-agi_{0}_challenges.json",
    ],
)
def test_kaggles_solutions_join_their_challenges(kaggle, name):
    own = arc(name.format("training"), name.format("evaluation"))
    training, held_out = (grids(own, part.targets) for part in own.parts)
    assert training == [[[4, 0]], [[4, 1]], [[4, 2]], [[4, 3]], [[5, 0]], [[5, 1]]]
    assert held_out == [[[5, 2]], [[5, 3]]]
    assert grids(own, read(own, name.format("evaluation")).targets) == held_out


@pytest.mark.parametrize(
    ("solutions", "name", "message"),
    [
        ({"training": [[[1]]]}, "challenges", r"a list of 2 grid\(s\) under 'training'"),
        ({"other": [[[1]], [[1]]]}, "challenges", "under 'training'"),
        ({"training": [[[1]], [[11]]]}, "challenges", "solution 2 must be"),
        ({"training": [[[1]], [[1]]]}, "solutions", "holds only solutions"),
    ],
)
def test_solutions_that_do_not_fit_are_refused(kaggle, solutions, name, message):
    write("k/arc-agi_training_solutions.json", solutions)
    with pytest.raises(UserError, match=message):
        arc(f"k/arc-agi_training_{name}.json").batch(0)


def test_scores_are_averaged_by_task(monkeypatch):
    own = arc(write("a.json", task(1)), write("b.json", {"one": task(2), "three": task(3, 3)}))

    def answers_at(model, depths, batch_size, puzzles):
        is_right = (puzzles.targets[:, :1] == 2 + 2) | (puzzles.inputs[:, :1] == 2 + 2)
        return scoring.Answers(puzzles.targets[None] * is_right, np.zeros((1, puzzles.size)))

    monkeypatch.setattr(scoring, "answers_at", answers_at)
    [scores] = scoring.measure_puzzles(None, own, own.parts[1], [1])
    assert scores["solved"][0] == scores["solved_in_two"][0] == pytest.approx((1 + 1 / 3) / 2)
    shares = np.concatenate([batch["shares"] for batch in own.validation_batches(3)])
    np.testing.assert_allclose(shares / 4, [1 / 2, 1 / 6, 1 / 6, 1 / 6, 0, 0], 1e-6)


def test_a_submission_has_every_task_and_replaces_no_other_file():
    sources = scoring.puzzle_sources(arc("a"), {"a": task(1), "b": task(2, tests=0)})
    tasks, path = read_arc_tasks(sources, 2), Path("submission.json")
    result = {"place": tasks[0].examples[-1].place, "answer": [[7]], "second_answer": []}
    write_submission(path, tasks, [result])
    assert json.loads(path.read_text()) == {
        "a": [{"attempt_1": [[7]], "attempt_2": [[0]]}],
        "b": [],
    }
    require_writable(path, tasks)
    with pytest.raises(UserError, match="would be lost"):
        require_writable(Path(write("a.json", {"a": task(1)})), tasks)
    with pytest.raises(UserError, match="both called 'a'"):
        require_writable(path, tasks * 2)


def test_known_tasks_keep_their_identifiers_and_views_at_another_seed():
    first = arc(write("a.json", {str(n): task(n) for n in (3, 5, 7)}), views=4)
    later = arc(write("b.json", {str(n): reordered(task(n)) for n in range(1, 10)}), seed=1)
    later.go_on_from(first.arc_tasks)
    views = [x.in_views(read(x, "a.json"), np.arange(1, 4)) for x in (first, later)]
    np.testing.assert_array_equal(views[0].identifiers, views[1].identifiers)
    np.testing.assert_array_equal(views[0].targets, views[1].targets)
    assert sorted(read(later, "b.json").identifiers) == list(range(0, 36, 4))
    assert later.fingerprint != arc("b.json", seed=1, views=4).fingerprint


def test_a_run_that_stored_no_identifiers_keeps_them_while_its_files_do():
    tasks = {"a": task(1), "b": task(2), "twin": reordered(task(1)), "c": task(3)}
    pairs = [pair for each in tasks.values() for pair in each["train"] + each["test"]]
    inputs = [[2 + pair["input"][0][0], 1, 1, 0] for pair in pairs]
    targets = [[*(2 + x for x in pair["output"][0]), 1, 1] for pair in pairs]
    digest = hashlib.sha256(np.array([inputs, targets], np.uint8)).hexdigest()
    written = (json.dumps(each["train"], sort_keys=True).encode() for each in tasks.values())
    numbers = np.argsort([hashlib.sha256(x).hexdigest() for x in written]).argsort()

    own = arc(write("a.json", tasks))
    own.go_on_from(migrations.arc_tasks(arc("a.json"), digest))
    assert read(own, "a.json").identifiers.tolist() == numbers.tolist()
    assert own.fingerprint == digest and own.arc_tasks.count == 4
    write("a.json", tasks | {"c": task(4)})
    with pytest.raises(UserError, match="moved or changed"):
        arc("a.json").keep_to(migrations.arc_tasks(arc("a.json"), digest))


def test_a_list_of_another_model_is_refused():
    arc(write("a.json", task(1)), views=3).arc_tasks.save(Path())
    with pytest.raises(UserError, match="lists 3 identifiers, and its model has 6"):
        ArcIdentifiers.read(Path("arc_tasks.json"), 6)


@pytest.mark.slow
def test_a_tuned_export_keeps_its_vectors_and_needs_no_training_files():
    settings = {"task.size": 2, "train.steps": 2, "optimizer.warmup_steps": 1}
    known = {"data.train": write("data/a.json", {"a": task(3), "b": task(7)}), "task.views": 2}
    first = loopjax.train("trm:smoke_arc", "first", settings | known)
    loopjax.export("first", "out")
    shutil.rmtree("data")
    settings |= {"init.source": "out", "seed": 1, "optimizer.learning_rate": 1e-12}
    settings["data.train"] = write("new.json", {str(n): task(n) for n in (1, 2, 7)})
    with pytest.raises(UserError, match=r"Leave out task\.views"):
        loopjax.train("trm:smoke_arc", "tuned", settings | {"task.views": 3})
    tuned = loopjax.train("trm:smoke_arc", "tuned", settings)
    before, after = first.identifier_vectors[...], tuned.identifier_vectors[...]
    assert len(after) == 8 and np.abs(before).max() > 1e-4
    np.testing.assert_allclose(after, np.pad(before, ((0, 4), (0, 0))), atol=1e-8)
    assert loopjax.train(None, "tuned").arc_tasks == tuned.arc_tasks

    [expected] = loopjax.solve("out", [task(3)])
    loopjax.solve("tuned", {"a": reordered(task(3))}, submission="submission.json")
    [attempts] = json.loads(Path("submission.json").read_text())["a"]
    assert attempts["attempt_1"] == (expected["answer"] or [[0]])
    with pytest.raises(UserError, match="no identifier"):
        loopjax.solve("out", "new.json")
