"""A cell's loop in which every token runs every iteration. It takes hooks, and has a gradient."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from loopjax.halting.gates import GateFold
from loopjax.layers.cache import no_keys_yet
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.remat import REMAT, REMAT_ONCE
from loopjax.layers.scope import GATE_LOGIT, Records
from loopjax.model.cache import LoopCache
from loopjax.model.cell import prepared
from loopjax.model.output import MOTION, Output
from loopjax.model.spec import RunSpec, Span
from loopjax.model.step import iterate, trace_cell
from loopjax.recurrence.loop import At, Outcome, Tick, loop, with_hooks
from loopjax.recurrence.observers import choose

# So few of a row's positions tell the size of its state, and cost next to nothing to read.
WATCHED_POSITIONS = 4


class _Carry(NamedTuple):
    outcome: Outcome
    cache: LoopCache
    # With a row for each iteration.
    records: Records
    gate: GateFold | None


def full_loop(
    model: Any,
    index: int,
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    cell, config, shape = model.groups[index], model.config, source.shape[:2]
    plan, span = spec.plan, spec.depth if isinstance(spec.depth, Span) else None
    traced = trace_cell(model, cell, start.state, source, context)
    serves_last_keys = span is not None and span.keeps_keys
    held, decodes = cache, cache.layers is not None
    if not decodes:  # A decoder has prepared its cells already, once for all its tokens.
        cell = prepared(cell, plan)
        if config.cache_sharing == "first" or (serves_last_keys and not config.routes):
            held = LoopCache(no_keys_yet(config, traced.block_passes, *shape))

    def step(carry: _Carry, tick: Tick) -> _Carry:
        old, running = carry.outcome.state, span.takes(tick.iteration) if span else None
        told = dataclasses.replace(context, writes=running if serves_last_keys else None)
        new, held, records = iterate(model, cell, old, source, told, carry.cache, tick)
        if running is not None:
            new = choose(running, new, old)
        if span and span.first is not None:
            # A row that starts late has the mean over its own iterations, as it would alone.
            share = (tick.iteration >= span.first) * plan.loops / (plan.loops + 1 - span.first)
            side = {name: share * value for name, value in records.by_position.items()}
            records = dataclasses.replace(records, by_position=side)
        if spec.training:
            records += Records(whole={MOTION: _motion(old, new)})
        outcome = with_hooks(carry.outcome, new, At(index, tick.iteration), spec.edit, spec.observe)
        gate = carry.gate
        if (logit := cell.gate_logit(outcome.state, tick.iteration, plan.loops)) is not None:
            records += Records({GATE_LOGIT: logit})
            if gate:
                gate = gate.take(gate.chance(logit, tick.iteration == plan.loops), outcome.state)
        row = tick.iteration - 1
        rows = jax.tree.map(lambda rows, x: rows.at[row].set(x), carry.records, records)
        return _Carry(outcome, held, rows, gate)

    shapes = traced.records
    if config.has_gate:
        shapes += Records({GATE_LOGIT: jnp.zeros(shape)})
    if spec.training:
        shapes += Records(whole={MOTION: jnp.zeros((shape[0], 2))})
    rows = jax.tree.map(lambda x: jnp.zeros((plan.max_loops, *x.shape), x.dtype), shapes)
    gate = GateFold.start(shape, start.state) if config.mixes_states else None
    # A scan keeps as much for the backward pass of each iteration, however few tokens took it.
    unroll = config.routes and spec.training is not None
    remat = (REMAT_ONCE if unroll else REMAT)[config.remat]
    last = loop(step, _Carry(start, held, rows, gate), plan, remat=remat, unroll=unroll).state
    outcome = last.outcome._replace(state=last.gate.mixture) if last.gate else last.outcome
    cache = last.cache if decodes else cache
    return Output.of(outcome, cache=cache, in_loops=last.records)


def _motion(old: PyTree, new: PyTree) -> Float[Array, "batch 2"]:
    """Each row's mean squares of its state and of that state's change, for the training log."""

    def watched(state: PyTree) -> Float[Array, "batch numbers"]:
        floats = (x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating))
        parts = []
        for x in floats:
            stride = max(1, x.shape[1] // WATCHED_POSITIONS)
            # The last position is among them, since it has read all the others.
            parts.append(x[:, (x.shape[1] - 1) % stride :: stride].reshape(len(x), -1))
        return jax.lax.stop_gradient(jnp.concatenate(parts, 1, dtype=jnp.float32))

    before, after = watched(old), watched(new)
    return jnp.square(jnp.stack([after, after - before], 1)).mean(-1)
