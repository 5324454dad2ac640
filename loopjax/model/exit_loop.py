"""A cell's loop that tokens leave. One that has left serves its last keys and values.

The same code scores whole sequences and decodes. Without a decoder's cache, each layer's keys and
values are kept in a cache of one slot, which only running tokens write.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from loopjax.halting.early_exit import Tokens, run_until_exit
from loopjax.halting.gates import GateFold
from loopjax.halting.readouts import Readout, Score
from loopjax.layers.cache import LoopCaches, empty_layers, empty_loop_layers
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cell import Cell, advance, rehearse
from loopjax.model.controls import Controls
from loopjax.model.full_loop import Looped
from loopjax.model.iteration import Iteration
from loopjax.model.readout_scores import Reading, score_readings, take_columns
from loopjax.recurrence.loop import Outcome, Tick
from loopjax.recurrence.plan import Plan


class Progress(NamedTuple):
    """What each token carries from one iteration to the next."""

    state: PyTree
    # The head's input, if the readout reads logits.
    features: Hidden | None
    gate: GateFold

    @classmethod
    def start(cls, cell: Cell, readout: Readout, state: PyTree, source: Hidden) -> "Progress":
        gate = GateFold.start(source.shape[:2], state if cell.mixes_states else None)
        return cls(state, jnp.zeros_like(source) if readout.reads_logits else None, gate)

    def result(self) -> PyTree:
        if self.gate.mixture is None:
            return self.state
        return self.gate.take(self.gate.remaining, self.state).mixture


class Inputs(NamedTuple):
    source: Hidden
    context: Context
    decide_at: Int[Array, " batch"] | None = None


def exit_loop(
    model: Any,
    index: int,
    plan: Plan,
    controls: Controls,
    start: Outcome,
    source: Hidden,
    context: Context,
    caches: LoopCaches,
) -> Looped:
    cell, config, shape = model.groups[index], model.config, source.shape[:2]
    exit, decodes, by_row = controls.exit, caches.blocks is not None, controls.decide_at is not None
    assert exit is not None
    held = caches
    if not decodes and (not by_row or config.cache_sharing == "first"):
        passes = rehearse(model, cell, start.state, source, context).block_passes
        probe = empty_layers(config, config.coda, 1, *shape) if exit.readout.reads_logits else None
        held = LoopCaches(empty_loop_layers(config, passes, 1, *shape), probe)
    live = jnp.ones(shape, bool) if context.live is None else context.live
    tokens, held = run_until_exit(
        functools.partial(exit_step, model, cell, exit.readout, plan),
        Tokens.start(Progress.start(cell, exit.readout, start.state, source), live, plan),
        Inputs(source, context.by_token(len(source), decodes), controls.decide_at),
        held,
        plan,
        exit,
        # A user's code may mix tokens without attention.
        splits_rows=not (by_row or config.own_code) and context.reach is None,
        # Moving rows of a whole cache would cost more than it saves.
        moves_rows=not decodes,
    )
    return Looped(Outcome(tokens.state.result()), held if decodes else caches, {}, tokens.depth)


def exit_step(
    model: Any,
    cell: Cell,
    readout: Readout,
    plan: Plan,
    before: Progress,
    inputs: Inputs,
    running: Bool[Array, "batch length"],
    caches: LoopCaches,
    tick: Tick,
) -> tuple[Progress, Score, LoopCaches]:
    context = dataclasses.replace(inputs.context, writes=running, iteration=tick.iteration)
    step = Iteration(model, inputs.source, tick, context, caches.blocks)
    state, features, probe = advance(cell, before.state, step), None, caches.probe
    if readout.reads_logits:
        features, probe = model.finish(cell.read(state), context, probe)
    gate = before.gate
    if (logit := cell.gate_logit(state, tick.iteration, plan.loops)) is not None:
        gate = gate.take(gate.chance(logit, last=False), state)
    now = Progress(state, features, gate)

    pair = [Reading(cell.read(p.state), p.features, p.gate.remaining) for p in (now, before)]
    if inputs.decide_at is not None:
        pair = take_columns(pair, inputs.decide_at[:, None])
    score = score_readings(model, (readout,), tick.iteration, *pair)[..., 0]
    if cell.routes:  # A token that its router has let go has no more to do, whatever the readout.
        left = pair[0].remaining < 0.5
        score = jnp.where(left, -jnp.inf if readout.falls else jnp.inf, score)
    return now, score, LoopCaches(step.cache, probe)
