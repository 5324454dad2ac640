"""A run recorded once, from which every readout and threshold can be swept and calibrated."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from loopjax.analysis.thresholds import ROUNDING, Point, best_point, bisected, candidates
from loopjax.errors import UserError, require, unknown
from loopjax.halting.readouts import ORACLE, READOUTS, Exit, Readout, ReadoutLike, find_readout
from loopjax.model.chunks import in_chunks
from loopjax.model.network import Batch, Network, deciding_positions
from loopjax.model.predictions import predict
from loopjax.model.readout_scores import refusal, take_columns, trace_readouts
from loopjax.model.spec import RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import on_mesh_of, without_mesh
from loopjax.recurrence.plan import Plan

Exits = Int[np.ndarray, " units"]
THRESHOLDS = 200


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """Each readout's score for each unit, an example or a token, after each loop.

    Args:
        scores: By the name of the readout.
        right: How good each unit's answer is at each loop. Accuracy is its mean at the exits.
        judge: Measures the accuracy of the units' exits, in place of that mean.
        real_exits: Runs the model with a readout and a threshold, where a unit that exits changes
            what later ones compute.
    """

    scores: Mapping[str, Float[np.ndarray, "loops units"]]
    right: Float[np.ndarray, "loops units"]
    judge: Callable[[Exits], float] | None = None
    real_exits: Callable[[str, float], Point] | None = None

    @property
    def readouts(self) -> list[str]:
        return [*self.scores, ORACLE]

    def exits(self, readout: str, threshold: float) -> Exits:
        """The first loop, from 1, at which each unit reaches the threshold, or else the last."""
        score, limit = self._score(readout), np.float32(threshold)
        falls = readout == ORACLE or (readout in READOUTS and READOUTS[readout].falls)
        stops = score <= limit if falls else score >= limit
        stops[-1] = True
        return stops.argmax(0) + 1

    def at(self, readout: str, threshold: float) -> Point:
        """As recorded: every unit has run to the end, and is read at its exit."""
        exits = self.exits(readout, threshold)
        right = np.take_along_axis(self.right, exits[None] - 1, 0)
        accuracy = self.judge(exits) if self.judge else right.mean(dtype=np.float64)
        return Point(float(threshold), float(accuracy), float(exits.mean()))

    def run(self, readout: str, threshold: float) -> Point:
        """With real exits. By token, that runs the model again."""
        self._score(readout)
        if self.real_exits is None or readout in (ORACLE, "fixed"):
            return self.at(readout, threshold)
        return self.real_exits(readout, threshold)

    def sweep(self, readout: str, count: int = THRESHOLDS) -> list[Point]:
        """About `count` thresholds, from stopping at once to never stopping."""
        scores, rounding = self._score(readout)[:-1], 0 if readout == ORACLE else ROUNDING
        depths = range(1, len(self.right) + 1)
        thresholds = [] if readout == "fixed" else candidates(scores, count, rounding)
        return [self.at(readout, threshold) for threshold in thresholds or depths]

    def calibrate(
        self, readout: str, *, accuracy: float | None = None, depth: float | None = None
    ) -> float | None:
        """The threshold that best meets one target under real exits, or None if none meets it.

        That is the shallowest that reaches `accuracy`, or the most accurate within a mean `depth`.
        Calibrate on validation data only. By token, the model runs about 8 more times.
        """
        recorded = self.sweep(readout)
        if self.real_exits is None or readout in (ORACLE, "fixed"):
            point = best_point(recorded, accuracy=accuracy, depth=depth)
        else:
            thresholds = [each.threshold for each in sorted(recorded, key=lambda x: x.depth)]
            run = functools.partial(self.real_exits, readout)
            point = bisected(thresholds, run, accuracy=accuracy, depth=depth)
        return point and point.threshold

    def _score(self, readout: str) -> Float[np.ndarray, "loops units"]:
        if readout not in self.readouts:
            raise unknown("recorded readout", readout, self.readouts)
        return self._oracle if readout == ORACLE else self.scores[readout]

    @functools.cached_property
    def _oracle(self) -> Float[np.ndarray, "loops units"]:
        """The most that a unit can still gain for each further loop.

        Stopping when that is at most a price gives the best accuracy for its mean depth.
        """
        right, rates = self.right.astype(np.float32), np.zeros(self.right.shape, np.float32)
        for ahead in range(1, len(right)):
            rates[:-ahead] = np.maximum(rates[:-ahead], (right[ahead:] - right[:-ahead]) / ahead)
        # Breaking ties lets a price fall between units that would gain the same.
        return rates * np.linspace(1, 1.01, right.shape[1], dtype=np.float32)


def recordable(model: Network, readouts: Sequence[ReadoutLike] | None) -> tuple[Readout, ...]:
    """The readouts that are named, or else all that the model supplies."""
    model.check_readout(READOUTS["fixed"])
    if not (isinstance(model, LoopedTransformer) and model.shares_prefix):
        raise UserError(
            "In this model an exit changes what later loops start from, so one recording cannot "
            "predict the results of other thresholds. Evaluate the model with the readout at each "
            "threshold instead."
        )
    if readouts is None:
        return tuple(r for r in READOUTS.values() if not refusal(model.config, r))
    named = [readouts] if isinstance(readouts, str) or callable(readouts) else readouts
    found = tuple(dict.fromkeys(find_readout(r) for r in named if r != ORACLE))
    require(found, "Name at least one readout besides the oracle, which is always recorded.")
    require(len({r.name for r in found}) == len(found), "Two readouts have the same name.")
    for readout in found:
        model.check_readout(readout)
    return found


@without_mesh()
def record(
    model: Network,
    tokens: ArrayLike | Sequence,
    targets: ArrayLike | Sequence,
    *,
    readouts: Sequence[ReadoutLike] | None = None,
    loops: int | None = None,
    decide_at: Int[ArrayLike, "#batch"] | None = None,
    batch_size: int = 256,
) -> Trajectory:
    """Runs every loop, and keeps each readout's score and whether each answer was right.

    Args:
        model: A transformer whose short runs are the start of its long ones.
        tokens: Ids as [rows, length].
        targets: The right answer at each position of `tokens`.
        readouts: Names or functions, by default all that the model supplies.
        loops: The depth, by default the trained one.
        decide_at: The one position of each row that is recorded. By default all are, in order.
        batch_size: Rows at a time.
    """
    found, loops = recordable(model, readouts), model.loops if loops is None else loops
    assert isinstance(model, LoopedTransformer)
    plan, inputs, answers = Plan.fixed(loops), np.asarray(tokens), np.asarray(targets)
    model.check({"inputs": inputs}, loops)
    rows, length = inputs.shape[:2]
    shape = (rows, length, *model.config.outputs[:-1])
    require(answers.shape == shape, f"targets must have shape {shape}, not {answers.shape}.")
    require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
    columns = np.broadcast_to(np.arange(length), (rows, length))
    if decide_at is not None:
        columns = deciding_positions(decide_at, rows, length)[:, None]
    whole = {"inputs": inputs, "targets": answers, "columns": columns}
    starts = range(0, rows, batch_size)
    parts = [{name: x[start : start + batch_size] for name, x in whole.items()} for start in starts]
    with on_mesh_of(model):
        values = np.concatenate([_record(model, part, plan, found) for part in parts], axis=1)
    right, *scores = np.moveaxis(values.reshape(loops, -1, values.shape[-1]), -1, 0)
    by_name = {r.name: score for r, score in zip(found, scores, strict=True)}
    by_token = functools.partial(_exits_by_token, model, parts, plan, found)
    return Trajectory(by_name, right, real_exits=by_token if decide_at is None else None)


@without_mesh()
def _exits_by_token(
    model: LoopedTransformer,
    parts: Sequence[Batch],
    plan: Plan,
    readouts: Sequence[Readout],
    name: str,
    threshold: float,
) -> Point:
    [readout] = (each for each in readouts if each.name == name)
    with on_mesh_of(model):
        exit = Exit(readout, jnp.float32(threshold))
        right, depths = np.concatenate([_exited(model, part, plan, exit) for part in parts], 1)
    return Point(float(threshold), float(right.mean()), float(depths.mean()))


@jax.jit
def _exited(
    model: LoopedTransformer, batch: Batch, plan: Plan, exit: Exit
) -> Float[Array, "2 batch length"]:
    """Whether each token is right, and its depth."""
    batch = {**batch, "weights": jnp.ones(batch["columns"].shape)}
    output = model.forward(batch, RunSpec(plan, exit))
    assert output.exit_loops is not None
    return jnp.stack([predict(model, output.state, batch).right, output.exit_loops.mean(0)])


@functools.partial(jax.jit, static_argnames="readouts")
def _record(
    model: LoopedTransformer, batch: Batch, plan: Plan, readouts: tuple[Readout, ...]
) -> Float[Array, "loops batch count 1+readouts"]:
    logits = model.for_chunks().logits

    def right(features: Array) -> Float[Array, "batch count 1"]:
        def of_chunk(features: Array, targets: Array) -> Array:
            same = logits(features).argmax(-1) == targets
            return same.reshape(*same.shape[:2], -1).all(-1, keepdims=True).astype(jnp.float32)

        pair = take_columns((features, batch["targets"]), batch["columns"])
        return in_chunks(of_chunk, model.config.classes, *pair)

    return trace_readouts(model, readouts, batch, RunSpec(plan), batch["columns"], right)
