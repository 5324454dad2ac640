"""Answers a user's puzzles. Each stops when the model says so, and the next takes its row."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PyTree
from tqdm import tqdm

from loopjax.config.names import load_config
from loopjax.data.sources import Names
from loopjax.errors import UserError, require
from loopjax.evaluation.evaluate import loaded
from loopjax.evaluation.puzzles import (
    Answers,
    attempts,
    puzzle_model,
    puzzle_sources,
    puzzle_task,
    puzzles_in,
    read_state,
    require_finite,
    rows_at_once,
    verdicts_of,
)
from loopjax.evaluation.submission import require_writable, write_submission
from loopjax.limits import require_counts
from loopjax.model.network import Batch, Network
from loopjax.model.spec import RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.batches import place_batch
from loopjax.parallel.hosts import is_first
from loopjax.parallel.placement import mesh_of
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.plan import Plan
from loopjax.storage.paths import as_path
from loopjax.tasks.puzzles import ArcTask
from loopjax.tasks.puzzles.arc_files import read_arc_tasks
from loopjax.tasks.puzzles.task import Puzzles


@without_mesh()
def solve(
    model: Network | str | os.PathLike,
    puzzles: Names | Iterable[Any],
    *,
    kind: str | None = None,
    loops: int | None = None,
    draw: int = 0,
    limit: int | None = None,
    batch_size: int | None = None,
    submission: str | os.PathLike | None = None,
    config: Any = None,
    mesh: Mesh | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
) -> list[dict[str, Any]]:
    """Runs a model on each puzzle, until its halting head says that it is done.

    Args:
        model: A model, or anything that `loopjax.load` reads.
        puzzles: A file or a folder, or several. A folder with splits gives a held-out one. Or a
            list of puzzles, each as a file holds it: a string, a list or an array, a row such as
            `{"input": ..., "output": ...}`, or an ARC task. The answers may be left out.
        kind: "sudoku", "pairs", "maze" or "arc_agi". By default it is what the run trained on.
        loops: The most segments that a puzzle gets, by default as in training.
        draw: How many of the first puzzles are drawn after each segment.
        limit: The most puzzles to answer.
        batch_size: Puzzles at a time.
        submission: For ARC, a file to write as Kaggle's `submission.json`.
        config, mesh, dtype, param_dtype: As for `load`. `config` may also say what the task was.

    Returns:
        For each puzzle: its `place` in the file, the `answer`, how many `segments` it took, whether
        it `halted` by itself, and whether it is `correct`, or None if that is not known. Those that
        are drawn have `drawings`, of the puzzle and of each segment. ARC adds a `second_answer`.
    """
    require_counts(0, draw=draw)
    require_counts(1, loops=1 if loops is None else loops)
    config = None if config is None else load_config(config)
    network = puzzle_model(loaded(model, mesh, config, dtype, param_dtype, for_task=True))
    require(
        network.config.resumes,
        "This model cannot go on from a segment's state, as its loops differ. Use loopjax eval.",
    )
    task = puzzle_task(network, kind, model, config)
    sources = puzzle_sources(task, puzzles)
    given = puzzles_in(network, task, sources, limit, loops)
    if submission is not None:
        if not isinstance(task, ArcTask):
            raise UserError("submission (--submission) is for ARC. Leave it out.")
        require(limit is None, "A submission must hold every task. Leave out limit (--limit).")
        named = read_arc_tasks(sources, task.size)
        require_writable(as_path(submission), named)
    views = task.views if isinstance(task, ArcTask) else 1
    runner = _Runner(network, loops or network.loops, batch_size, draw, views)
    [tokens] = attempts(task, given, runner)
    right = np.any([own["solved"] for own in verdicts_of(task, given, tokens)], 0)

    results = []
    for index, (place, puzzle, target) in enumerate(zip(*given[:3], strict=True)):
        written = (task.written(attempt, puzzle) for attempt in tokens[index])
        result = {"place": place, **dict(zip(("answer", "second_answer"), written, strict=False))}
        result |= {"segments": runner.segments[index], "halted": runner.halted[index]}
        result["correct"] = bool(right[index]) if target.any() else None
        if index < draw:
            result["drawings"] = [task.drawn(x, puzzle) for x in (puzzle, *runner.history[index])]
        results.append(result)
    if submission is not None and is_first():
        write_submission(as_path(submission), named, results)
    return results


def _segment(
    model: LoopedTransformer, batch: Batch, state: PyTree, fresh: Bool[Array, " batch"] | None
) -> PyTree:
    return model.forward(batch, RunSpec(Plan.fixed(1), state=state, restarts=fresh)).state


class _Segments(NamedTuple):
    state: PyTree
    taken: Int[Array, ""]
    # Whether a puzzle has halted, or has answers that are not finite.
    ended: Bool[Array, ""]


@jax.jit
def _until_one_ends(
    model: LoopedTransformer, batch: Batch, state: PyTree, plan: Plan
) -> tuple[PyTree, Int[Array, ""], tuple[Array, Array]]:
    """The new state, the segments that it took, and what it says. `fresh` rows start anew."""

    def one_more(before: _Segments, tick: Tick) -> _Segments:
        state = _segment(model, batch, before.state, batch["fresh"] & (tick.iteration == 1))
        _, halts = read_state(model, batch, state)
        return _Segments(state, tick.iteration, (batch["busy"] & ~(halts <= 0)).any())

    first = _Segments(state, jnp.int32(0), jnp.array(False))
    last = loop(one_more, first, plan, until=lambda segments: segments.ended).state
    return last.state, last.taken, read_state(model, batch, last.state)


class _Runner:
    """Keeps each puzzle's record. Where a puzzle has several `views`, that is its first one's."""

    def __init__(
        self, model: LoopedTransformer, loops: int, batch_size: int | None, draw: int, views: int
    ) -> None:
        self.model, self.loops, self.batch_size = model, loops, batch_size
        self.draw, self.views, self.mesh = draw, views, mesh_of(model)
        self.segments: list[int] = []
        self.halted: list[bool] = []
        self.history: dict[int, list[np.ndarray]] = {}

    def __call__(self, puzzles: Puzzles) -> Answers:
        count, rows = puzzles.size, rows_at_once(self.model, puzzles, self.batch_size)
        tokens, logits = np.zeros(puzzles.inputs.shape, np.int32), np.zeros(count)
        segments, recorded = np.zeros(count, int), count // self.views
        drawn = min(recorded, self.draw - len(self.segments))
        # The puzzle in each row. Past the last, a row is idle.
        held, fresh, state = np.arange(rows), np.ones(rows, bool), None
        bar = tqdm(desc="Solving", total=count, leave=False, disable=None, unit="puzzle")
        with bar, jax.set_mesh(self.mesh):
            while (live := held < count).any():
                arrays = puzzles.take(held.clip(max=count - 1)).batch()
                batch = place_batch(arrays | {"fresh": fresh, "busy": live}, self.mesh)
                own = held[live]
                if state is None:
                    shapes = jax.eval_shape(_segment, self.model, batch, None, None)
                    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
                # A puzzle that is drawn is read after every segment.
                most = 1 if (own < drawn).any() else self.loops - int(segments[own].max())
                plan = Plan.fixed(most, self.loops)
                state, taken, read = _until_one_ends(self.model, batch, state, plan)
                tokens[own], logits[own] = (x[live] for x in jax.device_get(read))
                require_finite(logits[own])
                segments[own] += int(taken)
                for index in own[own < drawn].tolist():
                    self.history.setdefault(len(self.segments) + index, []).append(
                        tokens[index].copy()
                    )
                fresh = live.copy()
                fresh[live] = (logits[own] > 0) | (segments[own] == self.loops)
                held[fresh] = held.max() + 1 + np.arange(fresh.sum())
                bar.update(int(fresh.sum()))
        self.segments += segments[:recorded].tolist()
        self.halted += (logits[:recorded] > 0).tolist()
        return Answers(tokens[None], logits[None])
