"""Reuse-aware training: some positions stop early, so later ones learn to read such states."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from loopjax.config.reuse import ReuseConfig
from loopjax.model.network import Batch, Network
from loopjax.model.predictions import predict
from loopjax.model.spec import RunSpec, Span
from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Fold
from loopjax.recurrence.plan import Count

# Apart from the first state, which is drawn from each example's key as it is.
STREAM = 9

Depths = Int[Array, "batch length"]


def draw_stops(
    config: ReuseConfig, model: Network, batch: Batch, spec: RunSpec, step: Count
) -> Span:
    assert spec.keys is not None
    loops, length = spec.plan.loops, batch["inputs"].shape[1]

    def uniform(key: PRNGKeyArray) -> Float[Array, "5 length"]:
        return jax.random.uniform(jax.random.fold_in(key, STREAM), (5, length))

    by_row, chosen, when, later, level = jax.vmap(uniform, out_axes=1)(spec.keys)
    if config.at == "random":
        last = jnp.minimum(loops - 1, config.max_loops or loops)
        after = config.min_loops + (when * (last + 1 - config.min_loops)).astype(jnp.int32)
    else:
        arrival, confident = _settling(jax.lax.stop_gradient(model), batch, spec, level[:, :1])
        after = arrival if config.at == "arrival" else confident
    after += (later * (config.jitter + 1)).astype(jnp.int32)
    after = after.clip(config.min_loops, config.max_loops)
    stopping = (by_row[:, :1] < config.sequences) & (chosen < config.share)
    stopping &= batch.get("has_answer", True) & (step >= config.start_step)
    after = jnp.where(stopping, after, jnp.iinfo(jnp.int32).max)
    return Span(last=after, keeps_keys=config.kind == "exit")


def _settling(
    model: Network, batch: Batch, spec: RunSpec, level: Float[Array, "batch 1"]
) -> tuple[Depths, Depths]:
    """In a run with no stops: when each answer last changes, and first is as sure as `level`."""
    plan, shape = spec.plan, batch["inputs"].shape[:2]

    def watch(carry: tuple[Array, Depths, Depths], at: At, state: PyTree) -> tuple:
        before, arrival, confident = carry
        now = predict(model, state, batch)
        arrival = jnp.where((now.answer != before).any(-1), at.iteration, arrival)
        sure = jnp.where(now.confidence >= level, at.iteration, plan.loops)
        return now.answer, arrival, jnp.minimum(confident, sure)

    unanswered = jnp.full(batch["targets"].shape, -1, jnp.int32).reshape(*shape, -1)
    last = jnp.full(shape, plan.loops, jnp.int32)
    return model.forward(batch, spec.but(observe=Fold(watch, (unanswered, last, last)))).observed[
        1:
    ]
