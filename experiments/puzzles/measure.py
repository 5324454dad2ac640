"""Puzzles solved by depth and by difficulty, whether they stay solved, and with cells frozen."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.evaluation.puzzles import answers_at, cells_right, rows_at_once
from loopjax.limits import require_counts
from loopjax.report.results import Row
from loopjax.tasks.puzzles import SudokuTask
from loopjax.tasks.puzzles.sudoku import TEST
from loopjax.tasks.puzzles.sudoku_solver import GRADES, grades_of
from loopjax.tasks.puzzles.task import Puzzles, in_batches

REACH = 4
AS_TRAINED = "as trained"


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.task.kind == "sudoku", "This study is of Sudoku. Leave task.kind as it is.")
    counts = ("puzzles", "graded_puzzles", "graded_clues")
    require_counts(1, **{f"measure.{name}": options[name] for name in counts})
    for delay in np.ravel(options.delays).tolist():
        require_counts(0, **{"measure.delays": delay})
    _test_sets(parse_config(config).make_task(), options)


def _test_sets(task: SudokuTask, options: ConfigDict) -> dict[str, Puzzles]:
    """None is a training puzzle, in any form that augmentation gives it."""
    training, held_out = task.parts
    if not (task.data.train or task.data.valid):
        held_out = task.generated(options.puzzles, TEST, task.clues, task.grade)
    sets = {AS_TRAINED: held_out.take(slice(options.puzzles))}
    for grade in GRADES if task.size == 9 else ():
        sets[grade] = task.generated(options.graded_puzzles, TEST, options.graded_clues, grade)
    sets = {name: own.take(~task.repeats(own, training)) for name, own in sets.items()}
    require(sets[AS_TRAINED].size, "No puzzle is held out. Name some in data.valid.")
    return sets


def _solved(
    tokens: Int[np.ndarray, "*loops puzzles length"], puzzles: Puzzles
) -> Bool[np.ndarray, "*loops puzzles"]:
    return cells_right(tokens[..., None, :], puzzles).all((-2, -1))


def measure(model: Any, run: loopjax.Run) -> Iterator[Row]:
    if run.config.optimizer.average_decay:
        model = loopjax.load(run.folder, averaged=True)
    recurs = model.config.cell is not None
    depths = range(1, 1 + (REACH * model.loops if recurs else 1))
    for difficulty, puzzles in _test_sets(
        parse_config(run.config).make_task(), run.options
    ).items():
        tokens, logits = answers_at(model, depths, None, puzzles)
        solved, at = _solved(tokens, puzzles), {"difficulty": difficulty}
        for loop, value in zip(depths, solved.mean(1), strict=True):
            yield {"metric": "solved", "value": value, "loop": loop, **at}
        by_rule = grades_of(puzzles.inputs - 1) == 0
        yield {"metric": "solved_by_rule", "value": by_rule.mean(), **at}
        if difficulty != AS_TRAINED or not recurs:
            continue
        halts = logits[: model.loops] > 0
        last = np.where(halts.any(0), halts.argmax(0), model.loops - 1)
        yield {"metric": "halted_solved", "value": solved[last, np.arange(puzzles.size)].mean()}
        yield {"metric": "halted_segments", "value": 1 + last.mean()}
        if (once := solved[: model.loops].any(0)).any():
            yield {"metric": "retained", "value": solved[-1, once].mean()}
        yield from _frozen(model, puzzles, tokens[: model.loops], run.options.delays)


def _frozen(
    model: Any, puzzles: Puzzles, clean: Int[np.ndarray, "loops puzzles length"], delays: Any
) -> Iterator[Row]:
    """Each cell keeps both its states from `delay` segments after its answer last changes."""
    passes, arrival = Passes(model, model.loops), loopjax.arrival_loops(clean)
    rows = rows_at_once(model, puzzles, None)
    arrival = np.pad(arrival, [(0, -puzzles.size % rows), (0, 0)], constant_values=1)
    for delay in np.ravel(delays).tolist():
        parts = zip(
            in_batches(puzzles, rows), arrival.reshape(-1, rows, arrival.shape[1]), strict=True
        )
        answers = [passes.stopped(batch, own + delay, exits=False).answer for batch, own in parts]
        solved = _solved(np.concatenate(answers)[: puzzles.size, :, 0], puzzles)
        yield {"metric": "frozen_solved", "value": solved.mean(), "delay": delay}
