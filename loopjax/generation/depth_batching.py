"""A round in which each row's token is at a depth of its own, so that none waits for a deeper one.

The weights are the same at every depth, so the model's step is taken for one row and mapped over
the batch. Its matmuls are still those of the whole batch, and any cell or readout runs unchanged.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from loopjax.generation.depth import RowDepths
from loopjax.generation.lockstep import tokens_at
from loopjax.generation.sampling import Sampler
from loopjax.generation.state import (
    DecodeSettings,
    DecodeState,
    PerRow,
    append_tokens,
    choose_tokens,
)
from loopjax.halting.early_exit import Tokens
from loopjax.halting.readouts import Exit, Readout, Score, View
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cache import LoopCache
from loopjax.model.exit_loop import Inputs, TokenState, exit_step
from loopjax.model.spec import RunSpec
from loopjax.model.token_flops import exit_flops, forward_flops
from loopjax.recurrence.loop import Tick, loop, ticks_of
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan

InLoop = tuple[Tokens, LoopCache]


def can_mix_depths(settings: DecodeSettings) -> bool:
    """Several loops have different weights, and a draft's tokens need one another's keys."""
    has_hooks = settings.edit is not None or settings.observe is not None or settings.contrasts
    return settings.model.config.groups == 1 and not settings.lookahead and not has_hooks


@jax.jit
def nothing_in_loop(settings: DecodeSettings, state: DecodeState) -> Tokens:
    rows = len(state.tokens)
    source = jnp.zeros((rows, 1, settings.model.config.width))
    return _started(settings, state, source, jnp.zeros(rows, bool))


def mixed_round(
    settings: DecodeSettings, sampler: Sampler, state: DecodeState, limits: PerRow
) -> DecodeState:
    """Rows whose tokens have left the loop take their next ones. Then all iterate a few times."""
    state = _finish(settings, sampler, state, limits)

    # The embedding and the prelude, which for a running token repeat what they gave before.
    model, cache, before = settings.model, state.cache, state.in_loop
    assert before is not None
    inputs, context = _last_tokens(settings, state)
    source, prelude = model.begin(inputs, context, cache.prelude)
    fresh = _started(settings, state, source, state.unfinished(limits))
    first = choose(before.running, before, fresh), cache.groups[0]
    # A row that has finished need read no keys.
    columns = jnp.where(first[0].running, context.places, 0)
    context = dataclasses.replace(context, columns=columns)

    def one_pass(carry: InLoop, _: Tick) -> InLoop:
        of_row = functools.partial(_iterate_row, settings)
        return jax.vmap(of_row)(carry, Inputs(source, context), state.rows.depth)

    passes = Plan.fixed(_passes_in_a_round(settings, state.tokens.shape[1]))
    tokens, caches = loop(one_pass, first, passes, until=lambda x: ~x[0].running.any()).state
    cache = cache._replace(prelude=prelude, groups=(caches,))
    return state._replace(cache=cache, in_loop=tokens)


def _passes_in_a_round(settings: DecodeSettings, length: int) -> int:
    """A token that has left waits half a round, but every round pays for the ends of the model.

    With ends that cost b and a pass that costs c, sqrt(R b / c) passes cost least at half depth.
    """
    config, readouts = settings.model.config, (None, *settings.readouts)
    ends = forward_flops(config, length, 0)
    one_pass = max(exit_flops(config, length, 1, readout) for readout in readouts) - ends
    return max(1, round(math.sqrt(settings.max_loops * ends / one_pass)))


def _last_tokens(
    settings: DecodeSettings, state: DecodeState
) -> tuple[Int[Array, "batch 1"], Context]:
    batch = tokens_at(state.tokens, state.lengths[:, None] - 1)
    context = settings.model.context(batch, RunSpec(state.rows.depth.plan, continues=True))
    return batch["inputs"], dataclasses.replace(context, columns=batch["positions"])


def _own_readout(readouts: Sequence[Readout], place: Int[Array, ""] | int) -> Readout:
    """The one at `place`. Its sign is such that it stops at or above a threshold of that sign."""

    def score(now: View, before: View) -> Score:
        scores = [_sign(readout) * readout.score(now, before) for readout in readouts]
        return jnp.stack(scores)[place] if scores else jnp.zeros_like(now.stopped)

    return Readout("own", score, reads_logits=any(readout.reads_logits for readout in readouts))


def _sign(readout: Readout) -> int:
    return -1 if readout.falls else 1


def _started(
    settings: DecodeSettings, state: DecodeState, source: Hidden, live: Bool[Array, " batch"]
) -> Tokens:
    [cell] = settings.model.groups
    first = choose(state.first.restarts, cell.start(source, None), state.first.state)
    start = TokenState.start(cell, _own_readout(settings.readouts, 0), first, source)
    return jax.vmap(Tokens.start)(start, live[:, None], state.rows.depth.plan)


def _finish(
    settings: DecodeSettings, sampler: Sampler, state: DecodeState, limits: PerRow
) -> DecodeState:
    """The coda and the head. What a running token writes there, it writes again when it leaves."""
    model, tokens, (_, context) = settings.model, state.in_loop, _last_tokens(settings, state)
    assert tokens is not None
    last_states = tokens.state.result()
    features, coda = model.finish(model.groups[0].read(last_states), context, state.cache.coda)
    chosen = choose_tokens(settings, sampler, features, state, limits, context.positions)
    wanted = ~tokens.running & (tokens.depth > 0) & state.unfinished(limits)[:, None]
    state = state._replace(cache=state.cache._replace(coda=coda))
    return append_tokens(state, chosen, wanted, tokens.depth.astype(float), last_states)


def _iterate_row(
    settings: DecodeSettings, carry: InLoop, inputs: Inputs, depth: RowDepths
) -> InLoop:
    model, plan = settings.model, depth.plan
    (tokens, caches), inputs = jax.tree.map(lambda x: x[None], (carry, inputs))
    done = jnp.minimum(tokens.depth[0, 0], plan.max_loops - 1)
    tick = jax.tree.map(lambda x: x[done], ticks_of(plan))
    readout = _own_readout(settings.readouts, depth.readout)
    sign = jnp.array([*map(_sign, settings.readouts), 1])[depth.readout]
    step = functools.partial(exit_step, model, model.groups[0], readout, plan)
    state, score, caches = step(tokens.state, inputs, tokens.running, caches, tick)
    tokens = tokens.after(state, score, Exit(readout, sign * depth.threshold, depth.delay))
    return jax.tree.map(lambda x: x[0], (tokens, caches))
