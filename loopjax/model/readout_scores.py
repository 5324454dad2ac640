"""Readouts' scores from a transformer's states: in a loop that halts, or along a whole run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from loopjax.halting.gates import GateFold
from loopjax.halting.readouts import Exit, Readout, View, make_exit
from loopjax.layers.linear import Hidden
from loopjax.model.chunks import in_chunks
from loopjax.model.config import ModelConfig
from loopjax.model.spec import Batch, RunSpec
from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Fold


class Reading(NamedTuple):
    """What is kept of an iteration: the head's input and not its logits, which are far larger."""

    state: Hidden
    features: Hidden | None
    # The gate's chance of not having stopped.
    remaining: Float[Array, "batch length"]


def refusal(config: ModelConfig, readout: Readout) -> str | None:
    """Why a model cannot supply this readout, if it cannot."""
    if config.reads_schedule:
        return (
            "This model's steps depend on its total number of loops, so a state before the last "
            "loop is not an answer, and no token can exit early. Give it fewer loops, or a "
            "schedule."
        )
    if config.halts_by_row:
        return (
            "This model's positions all leave the loop together, so no token can exit early. Use "
            "loopjax solve, which stops each puzzle when the model's halting head says that it is "
            "done."
        )
    if readout.name == "gate" and not config.has_gate:
        return (
            "The readout 'gate' needs an exit gate, and this model has none. Choose another, "
            "such as 'entropy', or fit a gate with the config finetune:gate."
        )
    if readout.reads_logits and not config.every_state_answers:
        return (
            f"The readout '{readout.name}' reads logits, which this model has only after its last "
            "group of looped layers. Choose gate, hidden_l2 or hidden_cosine."
        )
    return None


def own_exit(config: ModelConfig) -> Exit | None:
    """In a model that routes its tokens, the gate says when the router lets each one go."""
    return make_exit("gate", 0.5) if config.routes else None


def take_columns(tree: PyTree, columns: Int[Array, "batch count"]) -> PyTree:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, columns), tree)


def score_readings(
    model: Any,
    readouts: Sequence[Readout],
    iteration: Int[Array, ""],
    now: Reading,
    before: Reading,
) -> Float[Array, "batch length readouts"]:
    """Logits are made only if a readout uses them."""
    model = model.for_chunks()

    def view(reading: Reading, iteration: Int[Array, ""]) -> View:
        logits = jnp.zeros(()) if reading.features is None else model.logits(reading.features)
        return View(iteration, reading.state, logits, 1 - reading.remaining)

    def score(now: Reading, before: Reading) -> Float[Array, "batch chunk readouts"]:
        views = view(now, iteration), view(before, iteration - 1)
        return jnp.stack([readout.score(*views) for readout in readouts], axis=-1)

    before = before._replace(state=jnp.where(iteration == 1, 0, before.state))
    return in_chunks(score, 1 if now.features is None else model.config.classes, now, before)


def trace_readouts(
    model: Any,
    readouts: Sequence[Readout],
    batch: Batch,
    spec: RunSpec,
    columns: Int[Array, "batch count"],
    keep: Callable[[Hidden], Float[Array, "batch count kept"]],
) -> Float[Array, "loops batch count kept+readouts"]:
    """`keep(features)` and each readout's score at `columns`, after every loop of a full run."""
    [cell], plan = model.groups, spec.plan

    def watch(carry: tuple[Reading, Array], at: At, state: PyTree) -> tuple[Reading, Array]:
        (before, rows), features = carry, model.features(state, batch, spec)
        logit, gate = cell.gate_logit(state, at.iteration, plan.loops), GateFold(before.remaining)
        if logit is not None:
            gate = gate.take(gate.chance(take_columns(logit, columns), last=False))
        read, own = take_columns((cell.read(state), features), columns)
        now = Reading(read, own, gate.remaining)
        scores = score_readings(model, readouts, at.iteration, now, before)
        return now, rows.at[at.iteration - 1].set(jnp.concatenate([keep(features), scores], -1))

    zeros = jnp.zeros((*columns.shape, model.config.width))
    kept = jax.eval_shape(keep, jnp.zeros((*batch["inputs"].shape[:2], model.config.width)))
    rows = jnp.zeros((plan.max_loops, *columns.shape, kept.shape[-1] + len(readouts)))
    first = Reading(zeros, zeros, jnp.ones(columns.shape))
    return model.forward(batch, spec.but(observe=Fold(watch, (first, rows)))).observed[1]
