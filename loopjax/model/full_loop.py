"""A cell's loop in which every token runs every iteration. It takes hooks, and has a gradient."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from loopjax.halting.gates import GateFold
from loopjax.layers.cache import LoopCaches, StackCache, no_keys_yet
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.remat import REMAT, REMAT_ONCE
from loopjax.model.cell import advance, prepared, rehearse
from loopjax.model.controls import Stops
from loopjax.model.iteration import GATE_LOGIT, Iteration
from loopjax.recurrence.loop import At, Edit, Observer, Outcome, Tick, loop, with_hooks
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan


class Looped(NamedTuple):
    """What one of a model's loops gives, however it was run."""

    outcome: Outcome
    caches: LoopCaches
    side: dict[str, Float[Array, "batch length loops"]]
    exit_loops: Int[Array, "batch length"] | None = None


class _Carry(NamedTuple):
    outcome: Outcome
    cache: StackCache
    side: dict[str, Float[Array, "loops batch length"]]
    gate: GateFold | None


def full_loop(
    model: Any,
    index: int,
    plan: Plan,
    stops: Stops | None,
    waits: Int[Array, " batch"] | None,
    edit: Edit | None,
    observe: Observer | None,
    start: Outcome,
    source: Hidden,
    context: Context,
    caches: LoopCaches,
) -> Looped:
    cell, config, shape = model.groups[index], model.config, source.shape[:2]
    rehearsal, cache = rehearse(model, cell, start.state, source, context), caches.blocks
    serves_last_keys = stops and stops.exits and not config.routes
    if cache is None:  # A decoder has prepared its cells already, once for all its tokens.
        cell = prepared(cell, plan)
    if cache is None and (config.cache_sharing == "first" or serves_last_keys):
        cache = no_keys_yet(config, rehearsal.block_passes, *shape)

    def iterate(carry: _Carry, tick: Tick) -> _Carry:
        running = None if stops is None else tick.iteration <= stops.after
        told = dataclasses.replace(context, writes=running if stops and stops.exits else None)
        step, old = Iteration(model, source, tick, told, carry.cache), carry.outcome.state
        new = advance(cell, old, step)
        new = new if running is None else choose(running, new, old)
        if waits is not None:
            new = choose(tick.iteration > waits, new, old)
        outcome = with_hooks(carry.outcome, new, At(index, tick.iteration), edit, observe)

        gate = carry.gate
        if (logit := cell.gate_logit(outcome.state, tick.iteration, plan.loops)) is not None:
            step.side[GATE_LOGIT] = logit
            gate = gate and gate.take(gate.chance(logit, step.number == plan.loops), outcome.state)
        side = {name: x.at[step.number - 1].set(step.side[name]) for name, x in carry.side.items()}
        return _Carry(outcome, step.cache, side, gate)

    side = dict.fromkeys(rehearsal.side, jnp.zeros((plan.max_loops, *shape)))
    gate = GateFold.start(shape, start.state) if cell.mixes_states else None
    first = _Carry(start, cache, side, gate)
    # A scan keeps as much for the backward pass of each iteration, however few tokens took it.
    unroll = config.routes and context.progress is not None
    remat = (REMAT_ONCE if unroll else REMAT)[config.remat]
    outcome, cache, side, gate = loop(iterate, first, plan, remat=remat, unroll=unroll).state
    return Looped(
        outcome._replace(state=gate.mixture) if gate else outcome,
        caches._replace(blocks=caches.blocks and cache),
        {name: jnp.moveaxis(x, 0, -1) for name, x in side.items()},
    )
