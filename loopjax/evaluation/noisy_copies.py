"""Runs copies of each puzzle that differ by noise on their states (PTRM, arXiv 2605.19943)."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PyTree, UInt32
from tqdm import tqdm

from loopjax.errors import require
from loopjax.evaluation.benchmarks.metrics import mean
from loopjax.evaluation.puzzles import (
    Answers,
    first_state,
    has_halting_head,
    read_state,
    require_finite,
    require_resumes,
    rows_at_once,
    segment,
    values_of,
)
from loopjax.evaluation.samples import (
    Measured,
    Samples,
    item_scores,
    require_samples,
)
from loopjax.limits import require_counts
from loopjax.model.network import Batch
from loopjax.model.token_flops import forward_flops
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batches import place_batch
from loopjax.parallel.placement import mesh_of
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.observers import Trace
from loopjax.recurrence.plan import Plan
from loopjax.tasks.puzzles import ArcTask
from loopjax.tasks.puzzles.task import Cells, Puzzles, PuzzleTask, Tokens
from loopjax.tasks.task import Rows

# States are of about unit size, so long before this nothing is left of them.
MOST_NOISE = 100


class Copies(NamedTuple):
    """How many of each puzzle run. The defaults are a plain run."""

    samples: int = 1
    noise: float | None = None
    seed: int = 0

    @classmethod
    def checked(cls, samples: int | None, noise: float | None, seed: int | None) -> "Copies":
        samples = 1 if samples is None else samples
        require_samples(samples)
        is_number = isinstance(noise, Real) and not isinstance(noise, bool)
        require(
            noise is None or (is_number and 0 <= noise <= MOST_NOISE),
            f"noise must be a number from 0 to {MOST_NOISE}, not {noise!r}.",
        )
        require(
            noise or samples == 1,
            "Without noise, all the samples of a puzzle would be the same. Give noise (--noise) "
            "above 0, such as 0.5, or leave out samples.",
        )
        require(noise or seed is None, "seed has no effect on puzzles without noise. Leave it out.")
        require_counts(0, seed=0 if seed is None else seed)
        return cls(int(samples), float(noise) if noise else None, int(seed or 0))

    def batch(self, puzzles: Puzzles, copies: Int[np.ndarray, " batch"]) -> Rows:
        """`copies` counts through those of the first puzzle, then of the second, and so on."""
        indices, numbers = np.divmod(copies, self.samples)
        own = puzzles.take(indices)
        if self.noise is None:
            return own.batch()
        keys = [self._key(own, row, number) for row, number in enumerate(numbers.tolist())]
        return own.batch() | {"noise_keys": np.stack(keys)}

    def _key(self, puzzles: Puzzles, row: int, number: int) -> UInt32[np.ndarray, " 2"]:
        """From what the model reads of the puzzle, and not from its place in a file or a batch."""
        identifier = None if puzzles.identifiers is None else int(puzzles.identifiers[row])
        identity = repr((self.seed, number, identifier, puzzles.inputs[row].tolist())).encode()
        return np.frombuffer(hashlib.blake2b(identity, digest_size=8).digest(), "<u4")


@functools.partial(jax.jit, static_argnames="depths")
def _at_depths(
    model: LoopedTransformer, batch: Batch, noise: float | None, depths: tuple[int, ...]
) -> tuple[Array, Array]:
    def one_more(state: PyTree, tick: Tick) -> PyTree:
        return segment(model, batch, state, jnp.full(len(batch["inputs"]), tick.iteration), noise)

    read = Trace(functools.partial(read_state, model, batch))
    every = loop(one_more, first_state(model, batch), Plan.fixed(depths[-1]), observe=read).observed
    chosen = jax.tree.map(lambda x: x[np.array(depths) - 1], every)
    return jax.lax.with_sharding_constraint(chosen, PartitionSpec())


def answers_of_copies(
    model: LoopedTransformer,
    puzzles: Puzzles,
    copies: Copies,
    depths: Sequence[int],
    batch_size: int | None = None,
) -> Iterator[Answers]:
    """For each puzzle in turn, those of its copies after each of `depths`. No copy halts."""
    require_resumes(model)
    mesh, count = mesh_of(model), copies.samples
    rows, total = rows_at_once(model, puzzles, batch_size, count), puzzles.size * count
    ready: list[tuple[np.ndarray, np.ndarray]] = []
    for start in tqdm(range(0, total, rows), "Solving", leave=False, disable=None, unit="batch"):
        arrays = copies.batch(puzzles, np.arange(start, start + rows).clip(max=total - 1))
        with jax.set_mesh(mesh):
            batch = place_batch(arrays, mesh)
            tokens, logits = jax.device_get(_at_depths(model, batch, copies.noise, tuple(depths)))
        require_finite(logits)
        for row in range(min(rows, total - start)):
            ready.append((tokens[:, row], logits[:, row]))
            if len(ready) == count:
                yield Answers(*(np.stack(part, 1) for part in zip(*ready, strict=True)))
                ready = []


def ballots(task: PuzzleTask, puzzle: Cells, tokens: Tokens) -> list[str]:
    """Answers are compared as they are written, since what follows an answer's end is arbitrary."""
    return [json.dumps(task.written(answer, puzzle)) for answer in tokens]


def measure_copies(
    model: LoopedTransformer,
    task: PuzzleTask,
    puzzles: Puzzles,
    copies: Copies,
    depths: Sequence[int],
    batch_size: int | None = None,
) -> Iterator[Measured]:
    """At each depth. The errors are over puzzles, since copies of one are not independent."""
    require(
        not isinstance(task, ArcTask),
        "ARC has no pass@k, because it is scored on two attempts that are chosen by a "
        "vote over each task's augmented copies. Leave out samples, or use loopjax solve.",
    )
    puzzles.require_answers()
    by_depth: list[list[dict[str, float]]] = [[] for _ in depths]
    for index, answers in enumerate(answers_of_copies(model, puzzles, copies, depths, batch_size)):
        same = puzzles.take([index] * copies.samples)
        for scores, tokens, logits in zip(by_depth, *answers, strict=True):
            values = values_of(task, same, tokens[:, None])
            sureness = logits if has_halting_head(model) else None
            samples = Samples(ballots(task, same.inputs[0], tokens), sureness)
            means = {name: x.mean() for name, x in values.items()}
            scores.append(means | item_scores(samples, values["solved"]))
    length = puzzles.inputs.shape[1]
    for loops, scores in zip(depths, by_depth, strict=True):
        metrics = {name: mean([own[name] for own in scores]) for name in scores[0]}
        yield Measured(metrics, length * forward_flops(model.config, length, loops))
