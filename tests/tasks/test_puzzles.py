import itertools
import json

import numpy as np
import pytest

from loopjax import ModelConfig, UserError, load_config
from loopjax.cli import main
from loopjax.config.run import parse_config
from loopjax.data.config import DataConfig
from loopjax.data.sources import find_sources
from loopjax.evaluation.puzzles import Answers, attempts, puzzle_sources, values_of
from loopjax.model.network import Network
from loopjax.tasks.puzzles import ArcTask, MazeTask, PairsTask
from loopjax.training.validation import weighted_sums

pytestmark = pytest.mark.interpreted

PAIRS = {
    "lists": [([3, 0, 2], [0, 2, 3]), ([1], [])],
    "grids": [([[1, 2], [3, 4]], [[4], [3]]), ([[0]], [[7, 7]])],
    "texts": [("[()]", "naïve"), ("1 2", "3")],
}


def write_pairs(path, pairs):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps({"input": a, "output": b}) for a, b in pairs))
    elif path.suffix == ".csv":
        path.write_text("Input,Output\n" + "".join(f'"{a}","{b}"\n' for a, b in pairs), "utf-8")
    else:
        import pyarrow.parquet

        rows = [{"input": a, "output": b} for a, b in pairs]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return DataConfig(train=str(path))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", PAIRS)
def test_pairs_come_back_as_they_were_written(tmp_path, form, suffix):
    task = PairsTask(data=write_pairs(tmp_path / f"a.{suffix}", PAIRS[form]))
    _, inputs, targets, _ = task.parts[0]
    rows = zip(inputs, targets, strict=True)
    assert [(task.written(a, a), task.written(b, a)) for a, b in rows] == PAIRS[form]
    assert task.model_sizes["vocab_size"] == 1 + max(inputs.max(), targets.max())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (([1, -1], [1]), "holds -1"),
        (([1.5], [1]), "holds 1.5"),
        (("text", "text"), "are mixed"),
        (([1], None), "answer is missing"),
        (([1] * 9, [1]), "takes 10 tokens"),
    ],
)
def test_a_faulty_pair_is_refused_with_its_line(tmp_path, second, message):
    task = PairsTask(data=write_pairs(tmp_path / "a.jsonl", [([1], [2]), second]), length=4)
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        task.batch(0)


def test_new_inputs_are_read_for_a_trained_model_and_drawn(tmp_path):
    task, path = PairsTask(), tmp_path / "new.jsonl"
    path.write_text('{"input": [[1, 2], [3, 4]]}')
    [row] = task.read(find_sources(path), ModelConfig(vocab_size=32, context=12)).inputs
    assert len(row) == 12 and task.drawn(row, row) == "1 2\n3 4"
    path.write_text('{"input": [99]}')
    with pytest.raises(UserError, match=r"line 1: .*greater than any"):
        task.read(find_sources(path), ModelConfig(vocab_size=32, context=12))


def test_cell_accuracy_counts_only_the_cells_of_the_solution(tmp_path):
    pairs = [([[1]], [[1, 2], [3, 4]]), ([[2]], [[5]]), ([[3]], [])]
    task = PairsTask(data=write_pairs(tmp_path / "a.jsonl", pairs))
    puzzles = task.read_files()["train"]
    answers = puzzles.targets.copy()
    answers[0, 0] = answers[1, 1] = 0  # a cell, and the end of a line
    values = values_of(task, puzzles, answers[:, None])
    assert values["cell_accuracy"].tolist() == [0.75, 1, 1]
    assert values["solved"].tolist() == [False, False, True]
    bordered = np.array([[5, 6, 1, 1, 1, 0, 0, 0, 0]])
    assert ArcTask(size=3).cell_accuracy(bordered, bordered.clip(0, 5)) == 0.5


def test_a_puzzle_of_another_form_than_in_training_is_named(tmp_path):
    new, model = tmp_path / "new.csv", ModelConfig(vocab_size=62, context=6)
    write_pairs(new, [("312987054", "")])
    with pytest.raises(UserError, match="are text, but the model was trained on lists or grids"):
        PairsTask().read(find_sources(new), ModelConfig(vocab_size=14, context=13))
    task = PairsTask(data=write_pairs(tmp_path / "a.csv", [("98765", "56789")]))
    write_pairs(new, [([[1, 2], [3, 4]], "")])
    with pytest.raises(UserError, match="numbers, but the model was trained on text"):
        task.read(find_sources(new), model)
    write_pairs(new, [([1], "")])
    with pytest.raises(UserError, match="trained on text"):  # although it fits the model
        task.read(find_sources(new), model)


@pytest.mark.parametrize("broken", [("[[1], [2]", "[3]"), ("[3]", "[[1], [2]")])
def test_a_missing_bracket_is_named_unless_the_puzzles_are_text(tmp_path, broken):
    path = tmp_path / "a.csv"
    for line, pairs in ((2, [broken, ([1], [2])]), (3, [([1], [2]), broken])):
        with pytest.raises(UserError, match=f"line {line}: .* is missing a ']'"):
            PairsTask(data=write_pairs(path, pairs)).read_files()
    assert PairsTask(data=write_pairs(path, [broken, ("a", "b")])).read_files()["train"].size == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.xlsx", b"PK\3\4\0", "export it as CSV"), ("a.txt", "input".encode("utf-16"), "UTF-16")],
)
def test_a_workbook_or_utf_16_is_named(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        PairsTask(data=DataConfig(train=str(path))).read_files()


def test_a_header_may_be_plural(tmp_path):
    (path := tmp_path / "a.csv").write_text("Puzzles,Solutions\n[1],[2]\n")
    assert PairsTask(data=DataConfig(train=str(path))).read_files()["train"].targets.any()


def test_copies_of_an_input_are_held_out_together_at_every_seed(tmp_path):
    data = write_pairs(tmp_path / "a.jsonl", [([n % 60], [n % 7]) for n in range(180)])
    (training, held_out), other = (PairsTask(1, seed, data).parts for seed in (0, 1))
    assert held_out.size == 9 and not np.isin(held_out.inputs[:, 0], training.inputs[:, 0]).any()
    np.testing.assert_array_equal(held_out.inputs, other[1].inputs)


def test_a_maze_is_marked_along_its_one_path_and_read_back(tmp_path):
    task = MazeTask(8, 0, size=7, count=64)
    batch = task.batch(0)
    pairs = [
        (task.written(a, a), task.written(b, a))
        for a, b in zip(batch["inputs"], batch["targets"], strict=True)
    ]
    for maze, answer in pairs:
        at, route = maze.index("S"), []
        while answer[at] != "G":
            route.append(at)
            [at] = (
                n for n in (at - 9, at - 1, at + 1, at + 9) if answer[n] in "oG" and n not in route
            )
        assert len(route) == 1 + answer.count("o") and answer.replace("o", " ") == maze
    lines = task.drawn(batch["targets"][0], batch["inputs"][0]).splitlines()
    assert len(lines) == 9 and "".join(lines) == pairs[0][1]
    sources = find_sources(write_pairs(tmp_path / "a.csv", pairs).train)
    np.testing.assert_array_equal(
        task.read(sources, ModelConfig(context=81)).targets, batch["targets"]
    )


def is_shortest_path(maze, answer, side):
    """By listing every path that visits no cell twice."""

    def paths(route):
        if maze[route[-1]] == "G":
            return [route[1:-1]]
        row, column = divmod(route[-1], side)
        near = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        cells = [r * side + c for r, c in near if 0 <= r < side and 0 <= c < side]
        return [p for n in cells if maze[n] != "#" and n not in route for p in paths([*route, n])]

    every, marked = paths([maze.index("S")]), {n for n, x in enumerate(answer) if x == "o"}
    shortest = [set(path) for path in every if len(path) == min(map(len, every))]
    return marked in shortest and answer.replace("o", " ") == maze


def test_every_shortest_path_solves_a_maze_and_nothing_else_does():
    task, maze, given = MazeTask(), "S   " + "    " + " # G" + "    ", "Sooo   o # G    "
    free = [n for n, mark in enumerate(maze) if mark == " "]
    marked = (set(own) for size in range(7) for own in itertools.combinations(free, size))
    answers = ["".join("o" if n in own else x for n, x in enumerate(maze)) for own in marked]
    answers += [given.replace("#", " "), "S   o   oooG    ", given.replace("G", "o")]
    rows = [np.array([[*map("?# SGo".index, x)] for x in xs]) for xs in ([maze], [given], answers)]
    found = task.verdicts(*np.broadcast_arrays(*rows))
    expected = [is_shortest_path(maze, answer, 4) for answer in answers]
    assert sum(expected) == 7 and found["solved"].tolist() == expected
    assert found["exact_match"].tolist() == [answer == given for answer in answers]


class Writes(Network):
    def read(self, state, batch):
        return np.eye(6)[state]


def test_validation_counts_another_shortest_path_as_solved(tmp_path):
    valid = write_pairs(tmp_path / "b.jsonl", [("S  G", "So G")] * 2).train
    train = write_pairs(tmp_path / "a.jsonl", [("SG##", "SG##")]).train
    task = MazeTask(data=DataConfig(train=train, valid=valid))
    [batch] = task.validation_batches(3)
    answers = np.array([[*map("?# SGo".index, x)] for x in ("S oG", "So G", "????")])
    sums = weighted_sums(Writes(), answers, batch, task)
    assert (sums["solved"], sums["exact_match"]) == (2, 1)


def test_validation_counts_only_the_cells_of_the_solution(tmp_path):
    valid = write_pairs(tmp_path / "b.jsonl", [([0], [0, 1])]).train
    train = write_pairs(tmp_path / "a.jsonl", [([1], [1])]).train
    task = PairsTask(data=DataConfig(train=train, valid=valid))
    [batch] = task.validation_batches(2)
    sums = weighted_sums(Writes(), np.array([[4, 4, 1]] * 2), batch, task)
    assert sums["accuracy"] == pytest.approx(0.5)


def test_training_on_puzzles_suggests_solve(monkeypatch, capsys):
    monkeypatch.setattr("loopjax.train", lambda *_: None)
    record = {"config": {"task": {"kind": "pairs"}}}
    monkeypatch.setattr("loopjax.runs.folder.RunFolder.record", lambda _: record)
    main(["train", "trm:demo_pairs", "--workdir", "sorter"])
    assert "loopjax solve sorter FILE" in capsys.readouterr().err


def test_a_maze_whose_lines_make_no_square_is_refused():
    with pytest.raises(UserError, match="Puzzle 1: the maze has 2 lines"):
        MazeTask().read(puzzle_sources(MazeTask(), "S       \n       G"), ModelConfig(context=16))


@pytest.mark.parametrize(
    ("name", "passes", "symmetries"),
    [
        ("hrm:paper", 20_000, True),
        ("hrm:paper_maze", 20_000, False),
        ("trm:paper_maze", 50_000, False),
    ],
)
def test_a_published_recipe_makes_its_authors_passes(name, passes, symmetries):
    run = parse_config(load_config(name))
    assert run.train.steps == passes * 1000 // run.train.batch_size
    assert run.make_task().symmetries == symmetries


def arc_task(seed):
    """The output is the input without its last row."""
    grids = [np.random.default_rng([seed, n]).integers(10, size=(3, 2 + n)) for n in range(3)]
    pairs = [{"input": grid.tolist(), "output": grid[:-1].tolist()} for grid in grids]
    return {"train": pairs[:2], "test": pairs[2:]}


@pytest.fixture
def arc(tmp_path):
    (tmp_path / "train.json").write_text(json.dumps({"a": arc_task(0), "b": arc_task(1)}))
    (tmp_path / "valid.json").write_text(json.dumps(arc_task(1)))
    data = DataConfig(train=str(tmp_path / "train.json"), valid=str(tmp_path / "valid.json"))
    return ArcTask(64, 0, data, size=5, views=16)


def test_arc_trains_on_demonstrations_and_never_on_a_held_out_answer(arc):
    training, held_out = arc.parts
    assert (training.size, held_out.size, arc.model_sizes["identifiers"]) == (5, 1, 32)
    assert not (training.inputs == held_out.inputs).all(1).any()
    batch = arc.batch(0)
    assert (batch["inputs"][:, 0] == 0).any() and len(set(batch["identifiers"])) > 16
    # Wherever and however it is seen, an output lies within its input and has its colours.
    for given, answer in zip(batch["inputs"], batch["targets"], strict=True):
        assert set(answer[answer > 1]) <= set(given[given > 1])


def test_the_vote_undoes_each_view_and_keeps_the_two_commonest(arc):
    def answer(views):
        tokens = views.targets.copy()
        tokens[:9], tokens[9] = views.inputs[:9], 0
        return Answers(tokens[None], np.zeros((1, 16)))

    held_out, [expected] = arc.parts[1], arc_task(1)["test"]
    views = arc.in_views(held_out.take([0] * 16), np.arange(16))
    assert len({row.tobytes() for row in views.inputs}) == 16
    [[both]] = attempts(arc, held_out, answer)
    assert [arc.written(x, x) for x in both] == [expected["input"], expected["output"]]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (arc_task(2), "no identifier"),
        ({"train": [{"input": [[1], [1, 2]], "output": [[1]]}], "test": []}, "train 1: the input"),
        ({"train": [{"input": [[1]], "output": [[1] * 6]}], "test": []}, "is 1 x 6"),
        ([1], "an ARC task is"),
    ],
)
def test_an_arc_task_that_cannot_be_answered_is_refused(arc, tmp_path, task, message):
    (tmp_path / "new.json").write_text(json.dumps(task))
    with pytest.raises(UserError, match=message):
        arc.read(
            find_sources(tmp_path / "new.json"),
            ModelConfig(registers=1, identifiers=32, visibility="bidirectional"),
        )


def test_an_arc_model_has_exactly_the_identifiers_that_scoring_will_look_for(arc):
    run = parse_config(load_config("trm:smoke_arc", {"model.identifiers": 33}))
    with pytest.raises(UserError, match=r"need model\.identifiers=32"):
        run.sized_for(arc)


def test_published_arc_files_are_read_whole(public_data):
    folder = public_data / "puzzles" / "arc-agi" / "evaluation"
    task = ArcTask(data=DataConfig(train=str(folder), valid=str(folder)), views=8)
    tests = [
        p["output"] for f in sorted(folder.iterdir()) for p in json.loads(f.read_text())["test"]
    ]
    assert [task.written(x, x) for x in task.parts[1].targets] == tests
