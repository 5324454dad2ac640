"""Answers a user's puzzles. Each stops when the model says so, and the next takes its row."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PyTree
from tqdm import tqdm

from loopjax.config.names import load_config
from loopjax.data.sources import Names
from loopjax.errors import UserError, require, unknown
from loopjax.evaluation.evaluate import loaded
from loopjax.evaluation.noisy_copies import Copies, ballots
from loopjax.evaluation.puzzles import (
    Answers,
    attempts,
    first_state,
    has_halting_head,
    puzzle_model,
    puzzle_sources,
    puzzle_task,
    puzzles_in,
    read_state,
    require_finite,
    require_resumes,
    rows_at_once,
    segment,
    verdicts_of,
)
from loopjax.evaluation.samples import Choice, Samples, commonest, surest
from loopjax.evaluation.submission import require_writable, write_submission
from loopjax.limits import require_counts
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.batches import place_batch
from loopjax.parallel.hosts import is_first
from loopjax.parallel.placement import mesh_of
from loopjax.recurrence import observers
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.plan import Plan
from loopjax.storage.paths import as_path
from loopjax.tasks.puzzles import ArcTask
from loopjax.tasks.puzzles.arc_files import read_arc_tasks
from loopjax.tasks.puzzles.task import Cells, Puzzles, PuzzleTask

CHOICES = {"halting": surest, "vote": commonest}


@without_mesh()
def solve(
    model: Network | str | os.PathLike,
    puzzles: Names | Iterable[Any],
    *,
    kind: str | None = None,
    loops: int | None = None,
    samples: int | None = None,
    noise: float | None = None,
    choose: str | None = None,
    seed: int | None = None,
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
        loops: The most segments that a puzzle or a copy gets, by default as in training.
        samples, noise, seed: How many copies of each puzzle run, and the standard deviation of the
            noise on each one's state before every segment. The seed is 0 by default.
        choose: Which copy answers: "halting", that with the highest halting logit, or "vote", one
            with the commonest answer. By default it is "halting", if the model has such a head.
        draw: How many of the first puzzles are drawn after each segment.
        limit: The most puzzles to answer.
        batch_size: Puzzles, or copies of them, at a time.
        submission: For ARC, a file to write as Kaggle's `submission.json`.
        config, mesh, dtype, param_dtype: As for `load`. `config` may also say what the task was.

    Returns:
        For each puzzle: its `place` in the file, the `answer`, how many `segments` it took, whether
        it `halted` by itself, and whether it is `correct`, or None if that is not known. Those that
        are drawn have `drawings`, of the puzzle and of each segment. ARC adds a `second_answer`.
        With several samples, `segments` counts those of all copies, `votes` says how many gave the
        chosen answer, and the rest is of the chosen copy.
    """
    require_counts(0, draw=draw)
    require_counts(1, loops=1 if loops is None else loops)
    copies = Copies.checked(samples, noise, seed)
    config = None if config is None else load_config(config)
    network = puzzle_model(loaded(model, mesh, config, dtype, param_dtype, for_task=True))
    require_resumes(network)
    choice = _choice(network, copies, choose)
    task = puzzle_task(network, kind, model, config)
    sources = puzzle_sources(task, puzzles)
    given = puzzles_in(network, task, sources, limit, loops)
    if submission is not None:
        if not isinstance(task, ArcTask):
            raise UserError("submission (--submission) is for ARC. Leave it out.")
        require(limit is None, "A submission must hold every task. Leave out limit (--limit).")
        named = read_arc_tasks(sources, task.size)
        require_writable(as_path(submission), named)
    runner = _Runner(network, task, copies, choice, loops or network.loops, batch_size, draw)
    [tokens] = attempts(task, given, runner)
    right = np.any([own["solved"] for own in verdicts_of(task, given, tokens)], 0)

    results = []
    for index, (place, puzzle, target) in enumerate(zip(*given[:3], strict=True)):
        written = (task.written(attempt, puzzle) for attempt in tokens[index])
        result = {"place": place, **dict(zip(("answer", "second_answer"), written, strict=False))}
        result |= runner.records[index]
        result["correct"] = bool(right[index]) if target.any() else None
        if index < draw:
            result["drawings"] = [task.drawn(x, puzzle) for x in (puzzle, *runner.histories[index])]
        results.append(result)
    if submission is not None and is_first():
        write_submission(as_path(submission), named, results)
    return results


def _choice(model: LoopedTransformer, copies: Copies, choose: str | None) -> Choice:
    if choose is None:
        return surest if has_halting_head(model) else commonest
    require(copies.samples > 1, "choose has no effect on one sample. Give samples (--samples).")
    if choose not in CHOICES:
        raise unknown("way to choose", choose, CHOICES)
    require(
        choose == "vote" or has_halting_head(model),
        "This model has no halting head to choose by. Choose by vote.",
    )
    return CHOICES[choose]


class _Segments(NamedTuple):
    state: PyTree
    taken: Int[Array, ""]
    # Whether a puzzle has halted, or has answers that are not finite.
    ended: Bool[Array, ""]


@jax.jit
def _until_one_ends(
    model: LoopedTransformer, batch: Batch, state: PyTree, plan: Plan, noise: float | None
) -> tuple[PyTree, Int[Array, ""], tuple[Array, Array]]:
    """The new state, the segments that it took, and what it says. Rows with none `done` start."""

    def one_more(before: _Segments, tick: Tick) -> _Segments:
        state = segment(model, batch, before.state, batch["done"] + tick.iteration, noise)
        _, halts = read_state(model, batch, state)
        return _Segments(state, tick.iteration, (batch["busy"] & ~(halts <= 0)).any())

    state = observers.choose(batch["done"] == 0, first_state(model, batch), state)
    first = _Segments(state, jnp.int32(0), jnp.array(False))
    last = loop(one_more, first, plan, until=lambda segments: segments.ended).state
    return last.state, last.taken, read_state(model, batch, last.state)


class _Ended(NamedTuple):
    """A copy of a puzzle, as it stopped."""

    tokens: Cells
    halt_logit: float
    segments: int
    # Its answer after each segment, if it is drawn.
    history: list[Cells]


def _run_copies(
    model: LoopedTransformer, puzzles: Puzzles, copies: Copies, loops: int, rows: int, drawn: int
) -> Iterator[tuple[int, list[_Ended]]]:
    """A puzzle's index and its copies, once all have stopped. The first `drawn` keep a history."""
    mesh, count, drawn = mesh_of(model), puzzles.size * copies.samples, drawn * copies.samples
    # The copy in each row. Past the last, a row is idle.
    held, done, state = np.arange(rows), np.zeros(rows, np.int32), None
    histories, ended = defaultdict[int, list[Cells]](list), defaultdict[int, dict](dict)
    while (live := held < count).any():
        arrays = copies.batch(puzzles, held.clip(max=count - 1)) | {"done": done, "busy": live}
        # A puzzle that is drawn is read after every segment.
        most = 1 if (held < drawn).any() else loops - int(done.max())
        with jax.set_mesh(mesh):
            batch = place_batch(arrays, mesh)
            if state is None:
                shapes = jax.eval_shape(first_state, model, batch)
                state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            plan = Plan.fixed(most, loops)
            state, taken, read = _until_one_ends(model, batch, state, plan, copies.noise)
        tokens, logits = jax.device_get(read)
        require_finite(logits[live])
        done = done + live * np.int32(taken)
        for row in np.flatnonzero(held < drawn):
            histories[held[row]].append(tokens[row].copy())
        for row in np.flatnonzero(live & ((logits > 0) | (done == loops))):
            index, number = divmod(int(held[row]), copies.samples)
            history = histories.pop(held[row], [])
            ended[index][number] = _Ended(tokens[row].copy(), logits[row], int(done[row]), history)
            held[row], done[row] = held.max() + 1, 0
            if len(ended[index]) == copies.samples:
                yield index, [copy for _, copy in sorted(ended.pop(index).items())]


@dataclasses.dataclass
class _Runner:
    """Keeps each puzzle's record. Where a puzzle has several views, that is its first one's."""

    model: LoopedTransformer
    task: PuzzleTask
    copies: Copies
    choice: Choice
    loops: int
    batch_size: int | None
    draw: int
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    histories: list[list[Cells]] = dataclasses.field(default_factory=list)

    def __call__(self, puzzles: Puzzles) -> Answers:
        recorded = puzzles.size // (self.task.views if isinstance(self.task, ArcTask) else 1)
        drawn = min(recorded, self.draw - len(self.records))
        rows = rows_at_once(self.model, puzzles, self.batch_size, self.copies.samples)
        ends = _run_copies(self.model, puzzles, self.copies, self.loops, rows, drawn)
        bar = tqdm(ends, "Solving", puzzles.size, leave=False, disable=None, unit="puzzle")
        by_index = {index: self._chosen(puzzles.inputs[index], own) for index, own in bar}
        chosen, records = zip(*(by_index[index] for index in range(puzzles.size)), strict=True)
        self.records += records[:recorded]
        self.histories += (copy.history for copy in chosen[:recorded])
        tokens, logits = [copy.tokens for copy in chosen], [copy.halt_logit for copy in chosen]
        return Answers(np.array([tokens]), np.array([logits], float))

    def _chosen(self, puzzle: Cells, ended: list[_Ended]) -> tuple[_Ended, dict[str, Any]]:
        chosen, votes = ended[0], {}
        if len(ended) > 1:
            answers = ballots(self.task, puzzle, np.stack([copy.tokens for copy in ended]))
            number = self.choice(Samples(answers, np.array([copy.halt_logit for copy in ended])))
            chosen, votes = ended[number], {"votes": answers.count(answers[number])}
        segments = sum(copy.segments for copy in ended)
        return chosen, {"segments": segments, "halted": bool(chosen.halt_logit > 0), **votes}
