"""What is measured of each trained model. docs/reference/metrics.md defines every metric."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

import loopjax
from loopjax.report.results import Row
from loopjax.studies.definition import Run
from loopjax_experiments.mealy.examples import Examples, Pairs, draw_examples
from loopjax_experiments.mealy.guesser import guessed

OFF_FRONTIER = 2


def swap_position(length: int) -> int:
    """The paper's position 8, or the middle of a shorter trace."""
    return max(1, min(8, length // 2))


def _row(metric: str, value: Any, **coordinates: int) -> Row:
    return {"metric": metric, "value": np.mean(value), **coordinates}


class Bench:
    """One model on the held-out traces of the trained length H, read at its trained exit."""

    def __init__(self, model: loopjax.Network, run: Run) -> None:
        task, self.model, self.options = run.config.task, model, run.options
        self.length, self.exit = task.length, task.length + task.get("read_extra", 0)
        self.sizes = [tuple(np.atleast_1d(task[key]).tolist()) for key in ("states", "inputs")]
        self.delays = np.atleast_1d(self.options.get("delays", ())).tolist()
        self.transitions = task.get("transitions", "permutation")
        self.long = self.draw(1)[0]
        self.tokens = self.long.tokens[:, : -self.length]
        self.truth = self.long.answers[:, : self.length]
        # The action's number at each token, from 1; the table and the start token have 0.
        self.position = np.maximum(
            0, np.arange(self.length - self.tokens.shape[1], self.length) + 1
        )
        self.position = np.broadcast_to(self.position, self.tokens.shape[:2])

    def draw(self, position: int) -> tuple[Examples, Pairs]:
        counts = (self.options.machines, self.options.traces, self.length)
        return jax.device_get(draw_examples(*self.sizes, *counts, position, self.transitions))

    def answers(self, edit: Any = None) -> Int[np.ndarray, "exit examples length 2"]:
        answers = loopjax.answers_by_loop(self.model, self.tokens, self.exit, edit)
        return answers[:, :, -self.length :]

    def right(self, edit: Any) -> Bool[np.ndarray, "examples length"]:
        return (self.answers(edit)[-1] == self.truth).all(-1)


def measure(model: loopjax.Network, run: Run) -> Iterator[Row]:
    bench = Bench(model, run)
    log = loopjax.read_metrics(run.folder)
    yield _row("curriculum_stage", (stage := log[-1].get("stage", 0)) + 1)
    yield _row("curriculum_step", next(row["step"] for row in log if row.get("stage", 0) == stage))
    # The model is causal, so one run of long traces holds the endpoint of every shorter trace.
    answers = loopjax.answers_by_loop(model, bench.long.tokens, max(4 * bench.length, bench.exit))
    answers = answers[:, :, -2 * bench.length :]
    right = (answers == bench.long.answers).all(-1)
    yield _row("guess_accuracy", guessed(bench.tokens, bench.truth))
    yield from _accuracies(bench, right)
    yield from _swaps(bench)
    yield from _resets(bench)
    yield from _freezes(bench, answers[: bench.exit, :, : bench.length])
    yield from _freezes_at_appearance(bench, right[..., : bench.length])


def _accuracies(bench: Bench, right: Bool[np.ndarray, "loops examples 2*length"]) -> Iterator[Row]:
    length, accuracy = bench.length, right.mean(1)
    at_exit = right[bench.exit - 1, :, length - 1]
    yield _row("learned", at_exit.mean() >= bench.options.learned_accuracy)
    yield _row("exit_loop", bench.exit)
    yield _row("exit_accuracy", at_exit)
    for states in np.unique(bench.long.states):
        yield _row("exit_accuracy_by_size", at_exit[bench.long.states == states], states=states)
    for (loop, index), value in np.ndenumerate(accuracy):
        yield _row("endpoint_accuracy", value, length=index + 1, loop=loop + 1)
    for (loop, index), value in np.ndenumerate(accuracy[:, :length]):
        yield _row("position_accuracy", value, position=index + 1, loop=loop + 1)
    for loop, exact in enumerate(right[..., :length], 1):
        yield _row("trajectory_exact", exact.all(-1), length=length, loop=loop)
    frontier = loopjax.frontier_loops(accuracy[:, :length], bench.options.learned_accuracy)
    for position, loop in enumerate(frontier, 1):
        if loop:
            yield _row("frontier_loop", loop, position=position)


def _swaps(bench: Bench) -> Iterator[Row]:
    position = swap_position(bench.length)
    pairs = bench.draw(position)[1]
    yield _row("swap_pairs", pairs.differs.sum(), position=position)
    if not pairs.differs.any():
        return
    later = np.arange(position, bench.length)
    for loop in range(1, min(bench.exit, 2 * position + OFF_FRONTIER) + 1):
        source = bench.model(pairs.tokens, loops=loop).state
        swap = loopjax.Swap(source, bench.position == position, loop)
        answers = bench.answers(swap)
        follows = (answers == pairs.counterfactual).all(-1)[:, pairs.differs]
        at = {"position": position, "loop": loop}
        yield _row("swap_success_by_loop", follows[-1, :, -1], **at)
        if loop == position:
            yield _row("swap_success", follows[-1, :, -1], **at)
            yield _row("swap_continuation_exact", follows[later, :, later].all(0), **at)
            at_2h = loopjax.answers_by_loop(bench.model, bench.tokens, 2 * bench.length, swap)[-1]
            still = (at_2h[:, -1] == pairs.counterfactual[:, -1]).all(-1)
            yield _row("swap_success_at_2h", still[pairs.differs], **at)
        elif abs(loop - position) == OFF_FRONTIER:
            yield _row("off_frontier_swap_success", follows[-1, :, -1], **at)


def _resets(bench: Bench) -> Iterator[Row]:
    position = swap_position(bench.length)
    for loop in range(1, min(bench.exit, 2 * position + OFF_FRONTIER) + 1):
        right = bench.right(loopjax.Reset(bench.position == position, loop, to=loop - 1))
        yield _row("reset_accuracy", right[:, -1], position=position, loop=loop)


def _frozen(
    bench: Bench, loops: Int[np.ndarray, "#examples length"], clock: str = ""
) -> Iterator[Row]:
    """All actions, and then the first few alone, held from `loops` plus each delay."""
    header, prefix = bench.position.shape[1] - bench.length, swap_position(bench.length)
    due = np.broadcast_to(np.pad(loops, ((0, 0), (header, 0))), bench.position.shape)
    actions = bench.position > 0
    for delay in bench.delays:
        right = bench.right(loopjax.Freeze(due + delay, actions))
        yield _row(f"{clock}frozen_accuracy", right[:, -1], delay=delay)
        for position, column in enumerate(right.T, 1):
            yield _row(f"{clock}frozen_position_accuracy", column, delay=delay, position=position)
        right = bench.right(loopjax.Freeze(due + delay, actions & (bench.position <= prefix)))
        yield _row(f"{clock}prefix_frozen_accuracy", right[:, -1], delay=delay, position=prefix)


def _freezes(bench: Bench, clean: Int[np.ndarray, "exit examples length 2"]) -> Iterator[Row]:
    """By the clock of an answer's last change."""
    arrival = loopjax.arrival_loops(clean).max(-1)
    for position, loops in enumerate(arrival.T, 1):
        yield _row("arrival_loop", loops, position=position)
    yield from _frozen(bench, arrival)
    for delay in bench.delays:
        right = bench.right(loopjax.Freeze(bench.position + delay, bench.position > 0))
        yield _row("frontier_frozen_accuracy", right[:, -1], delay=delay)
        loops = np.minimum(arrival[:, -1] + delay, bench.exit)
        kept = clean[loops - 1, np.arange(len(arrival)), -1]
        yield _row("cached_accuracy", (kept == bench.truth[:, -1]).all(-1), delay=delay)


def _freezes_at_appearance(
    bench: Bench, right: Bool[np.ndarray, "loops examples length"]
) -> Iterator[Row]:
    """By the model's frontier. A clock for each example would stop at its lucky guesses."""
    frontier = loopjax.frontier_loops(right[: bench.exit].mean(1), bench.options.learned_accuracy)
    appearance = np.where(frontier, frontier, bench.exit)
    for position, loop in enumerate(appearance, 1):
        yield _row("appearance_loop", loop, position=position)
    yield from _frozen(bench, appearance[None], "appearance_")
    for delay in bench.delays:
        loops = np.minimum(appearance + delay, bench.exit)
        kept = right[loops - 1, :, np.arange(bench.length)]
        yield _row("appearance_cached_exact", kept.all(0), delay=delay)
