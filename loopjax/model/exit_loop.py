"""A cell's loop that tokens leave. One that has left serves its last keys and values.

The same code scores whole sequences and decodes. Without a decoder's cache, each layer's keys and
values are kept in a cache of one slot, which only running tokens write.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from loopjax.halting.early_exit import Rows, Tokens, run_until_exit
from loopjax.halting.gates import GateFold
from loopjax.halting.readouts import Exit, Readout, Score
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.scope import Scope
from loopjax.model.cache import LoopCache, cache_of_whole_rows
from loopjax.model.cell import Cell
from loopjax.model.output import Output
from loopjax.model.readout_scores import Reading, score_readings, take_columns
from loopjax.model.spec import RunSpec
from loopjax.model.step import iterate, trace_cell
from loopjax.recurrence.loop import Outcome, Tick
from loopjax.recurrence.plan import Plan


class TokenState(NamedTuple):
    """What each token carries from one iteration to the next."""

    state: PyTree
    # The head's input, if the readout reads logits.
    features: Hidden | None
    gate: GateFold

    @classmethod
    def start(cls, cell: Cell, readout: Readout, state: PyTree, source: Hidden) -> "TokenState":
        gate = GateFold.start(source.shape[:2], state if cell.config.mixes_states else None)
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
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    cell, config, shape = model.groups[index], model.config, source.shape[:2]
    plan, exit = spec.plan, spec.depth
    assert isinstance(exit, Exit)
    held, decodes, by_row = cache, cache.layers is not None, exit.decide_at is not None
    if not decodes and (not by_row or config.cache_sharing == "first"):
        passes = trace_cell(model, cell, start.state, source, context).block_passes
        held = cache_of_whole_rows(config, passes, 1, shape[0], shape[1], exit.readout.reads_logits)
    live = jnp.ones(shape, bool) if context.live is None else context.live
    tokens, held = run_until_exit(
        functools.partial(exit_step, model, cell, exit.readout, plan),
        Tokens.start(TokenState.start(cell, exit.readout, start.state, source), live, plan),
        Inputs(source, context.by_token(len(source), decodes), exit.decide_at),
        held,
        plan,
        exit,
        # A user's code may mix tokens without attention.
        splits_rows=not (by_row or config.own_code) and context.reach is None,
        # Moving rows of a whole cache would cost more than it saves.
        moves_rows=not decodes,
    )
    held = held if decodes else cache
    return Output.of(Outcome(tokens.state.result()), cache=held, exit_loops=tokens.depth)


def exit_step(
    model: Any,
    cell: Cell,
    readout: Readout,
    plan: Plan,
    before: TokenState,
    inputs: Inputs,
    running: Bool[Array, "batch length"],
    cache: LoopCache,
    tick: Tick,
    rows: Rows = None,
) -> tuple[TokenState, Score, LoopCache]:
    # Tiles hold any tokens, so nothing is recorded of them.
    context = dataclasses.replace(
        inputs.context, rows=rows, writes=running, iteration=tick.iteration, scope=Scope()
    )
    state, cache, _ = iterate(model, cell, before.state, inputs.source, context, cache, tick)
    features = None
    if readout.reads_logits:
        features, written = model.finish(cell.read(state), context, cache.readout)
        cache = cache._replace(readout=written)
    gate = before.gate
    if (logit := cell.gate_logit(state, tick.iteration, plan.loops)) is not None:
        gate = gate.take(gate.chance(logit, last=False), state)
    now = TokenState(state, features, gate)
    pair = [Reading(cell.read(p.state), p.features, p.gate.remaining) for p in (now, before)]
    if inputs.decide_at is not None:
        pair = take_columns(pair, inputs.decide_at[:, None])
    score = score_readings(model, (readout,), tick.iteration, *pair)[..., 0]
    if cell.routes:  # A token that its router has let go has no more to do, whatever the readout.
        left = pair[0].remaining < 0.5
        score = jnp.where(left, -jnp.inf if readout.falls else jnp.inf, score)
    return now, score, cache
