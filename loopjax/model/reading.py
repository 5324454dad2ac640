"""Readouts' scores from a transformer's states: in a loop that halts, or along a whole run."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from loopjax.halting.gates import take_share
from loopjax.halting.readouts import Readout, View
from loopjax.model.block import Hidden
from loopjax.model.network import LOGITS_PER_CHUNK, Batch
from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Fold
from loopjax.recurrence.plan import Plan

if TYPE_CHECKING:
    from loopjax.model.transformer import LoopedTransformer


class Reading(NamedTuple):
    """What is kept of an iteration: the head's input and not its logits, which are far larger."""

    state: Hidden
    features: Hidden | None
    # The gate's chance of not having stopped.
    remaining: Float[Array, "batch length"]


def take_columns(tree: PyTree, columns: Int[Array, "batch count"]) -> PyTree:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, columns), tree)


def score_readings(
    model: "LoopedTransformer",
    readouts: Sequence[Readout],
    iteration: Int[Array, ""],
    now: Reading,
    before: Reading,
) -> Float[Array, "batch length readouts"]:
    """Logits are made a chunk of positions at a time, and only if a readout uses them."""

    def view(reading: Reading, iteration: Int[Array, ""]) -> View:
        logits = jnp.zeros(()) if reading.features is None else model.logits(reading.features)
        return View(iteration, reading.state, logits, 1 - reading.remaining)

    def score(pair: tuple[Reading, Reading]) -> Float[Array, "*positions readouts"]:
        views = view(pair[0], iteration), view(pair[1], iteration - 1)
        return jnp.stack([readout.score(*views) for readout in readouts], axis=-1)

    before = before._replace(state=jnp.where(iteration == 1, 0, before.state))
    classes = model.config.classes
    size = -(-LOGITS_PER_CHUNK // classes)
    if now.features is None or now.state.shape[1] <= size:
        return score((now, before))
    by_column = jax.tree.map(lambda x: x.swapaxes(0, 1), (now, before))
    return jax.lax.map(score, by_column, batch_size=size).swapaxes(0, 1)


def trace_readouts(
    model: "LoopedTransformer",
    readouts: Sequence[Readout],
    batch: Batch,
    plan: Plan,
    columns: Int[Array, "batch count"],
    keep: Callable[[Hidden], Float[Array, "batch count kept"]],
) -> Float[Array, "loops batch count kept+readouts"]:
    """`keep(features)` and each readout's score at `columns`, after every loop of a full run."""
    [group] = model.groups

    def watch(carry: tuple[Reading, Array], at: At, state: Hidden) -> tuple[Reading, Array]:
        (before, rows), features = carry, model.features(state, batch)
        state, own = take_columns((state, features), columns)
        remaining = before.remaining
        if group.gate is not None:
            logit = group.gate_logit(state, at.iteration, plan.loops)
            remaining = take_share(remaining, logit, jnp.asarray(False)).remaining
        now = Reading(state, own, remaining)
        scores = score_readings(model, readouts, at.iteration, now, before)
        return now, rows.at[at.iteration - 1].set(jnp.concatenate([keep(features), scores], -1))

    zeros = jnp.zeros((*columns.shape, model.config.width))
    kept = jax.eval_shape(keep, jnp.zeros((*batch["inputs"].shape[:2], model.config.width)))
    rows = jnp.zeros((plan.max_loops, *columns.shape, kept.shape[-1] + len(readouts)))
    first = Reading(zeros, zeros, jnp.ones(columns.shape))
    return model.run(batch, plan, observe=Fold(watch, (first, rows))).observed[1]
