"""A round in which each row's token is at a depth of its own, so that none waits for a deeper one.

The weights are the same at every depth, so the iteration is written for one row and mapped over the
batch. Its matmuls are still those of the whole batch, and any cell or readout runs unchanged.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from loopjax.generation.state import Decoder, Decoding, PerRow, choose_tokens, read_at, settle
from loopjax.halting.early_exit import Tokens
from loopjax.layers.cache import LoopCaches
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.controls import Controls
from loopjax.model.exit_loop import Inputs, Progress, exit_step
from loopjax.model.token_flops import exit_flops, forward_flops
from loopjax.recurrence.loop import ticks_of
from loopjax.recurrence.observers import choose


class Flight(NamedTuple):
    """Each row's last settled token, as [batch, 1, ...]. At depth 0 it has yet to start."""

    tokens: Tokens
    source: Hidden
    caches: LoopCaches


def mixes_depths(decoder: Decoder, rows: int) -> bool:
    """Several loops have different weights, and a draft's tokens need one another's keys."""
    exits = decoder.exit is not None and decoder.draft_plan is None
    return exits and rows > 1 and decoder.model.config.groups == 1


def grounded(decoder: Decoder, state: Decoding) -> Decoding:
    """A state as `prefill` leaves it, in the form that `mixed_round` takes."""
    (rows, _), cache = state.tokens.shape, state.cache
    source = jnp.zeros((rows, 1, decoder.model.config.width))
    caches = cache.groups[0], cache.probe
    flight = Flight(_started(decoder, source, jnp.zeros(rows, bool)), source, LoopCaches(*caches))
    return state._replace(cache=cache._replace(groups=(), probe=None), flight=flight)


def mixed_round(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """Rows whose tokens have left the loop take their next ones. Then all iterate a few times."""
    state = _begin(decoder, _finish(decoder, state, limits), limits)
    context, passes = _context(decoder, state), _passes_in_a_round(decoder, state.tokens.shape[1])

    def goes_on(carry: tuple[int, Flight]) -> Bool[Array, ""]:
        return (carry[0] < passes) & carry[1].tokens.running.any()

    def one_pass(carry: tuple[int, Flight]) -> tuple[int, Flight]:
        return carry[0] + 1, jax.vmap(functools.partial(_iterate, decoder))(carry[1], context)

    return state._replace(flight=jax.lax.while_loop(goes_on, one_pass, (0, state.flight))[1])


def _passes_in_a_round(decoder: Decoder, length: int) -> int:
    """A token that has left waits half a round, but every round pays for the ends of the model.

    With ends that cost b and a pass that costs c, sqrt(R b / c) passes cost least at half depth.
    """
    config, readout = decoder.model.config, decoder.exit.readout if decoder.exit else None
    ends = forward_flops(config, length, 0)
    one_pass = exit_flops(config, length, 1, readout) - ends
    return max(1, round(math.sqrt(decoder.plan.max_loops * ends / one_pass)))


def _context(decoder: Decoder, state: Decoding) -> Context:
    positions = state.lengths[:, None] - 1
    batch = {"inputs": read_at(state.tokens, positions), "positions": positions}
    context = decoder.model.context(batch, Controls(continues=True))
    return dataclasses.replace(context, columns=positions)


def _started(decoder: Decoder, source: Hidden, live: Bool[Array, " batch"]) -> Tokens:
    [cell], exit = decoder.model.groups, decoder.exit
    assert exit is not None
    progress = Progress.start(cell, exit.readout, cell.start(source, None), source)
    return Tokens.start(progress, live[:, None], decoder.plan)


def _finish(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """The coda and the head. What a running token writes there, it writes again when it leaves."""
    model, tokens, context = decoder.model, state.flight.tokens, _context(decoder, state)
    x = model.groups[0].read(tokens.state.result())
    features, coda = model.finish(x, context, state.cache.coda)
    choice = choose_tokens(decoder, features, state, limits, context.positions)
    wanted = ~tokens.running & (tokens.depth > 0) & state.unfinished(limits)[:, None]
    state = state._replace(cache=state.cache._replace(coda=coda))
    return settle(decoder, state, choice, tokens.depth.astype(float), wanted)


def _begin(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """The embedding and the prelude, which for a running token repeat what they gave before."""
    context, flight = _context(decoder, state), state.flight
    inputs = read_at(state.tokens, context.positions)
    source, prelude = decoder.model.begin(inputs, context, state.cache.prelude)
    fresh = _started(decoder, source, state.unfinished(limits))
    flight = Flight(choose(flight.tokens.running, flight.tokens, fresh), source, flight.caches)
    return state._replace(cache=state.cache._replace(prelude=prelude), flight=flight)


def _iterate(decoder: Decoder, flight: Flight, context: Context) -> Flight:
    """Of one row."""
    model, plan, exit = decoder.model, decoder.plan, decoder.exit
    assert exit is not None
    tokens, caches, inputs = jax.tree.map(
        lambda x: x[None], (flight.tokens, flight.caches, Inputs(flight.source, context))
    )
    done: Int[Array, ""] = jnp.minimum(tokens.depth[0, 0], plan.max_loops - 1)
    tick: PyTree = jax.tree.map(lambda x: x[done], ticks_of(plan))
    step = functools.partial(exit_step, model, model.groups[0], exit.readout, plan)
    state, score, caches = step(tokens.state, inputs, tokens.running, caches, tick)
    tokens, caches = jax.tree.map(lambda x: x[0], (tokens.after(state, score, exit), caches))
    return Flight(tokens, flight.source, caches)
