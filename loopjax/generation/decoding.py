"""The one decoder, as compiled programs: it reads prompts, puts them in rows, and adds tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int, PyTree

from loopjax.backend import TENSOR_AXIS, batch_axes
from loopjax.generation.depth_batching import mixed_round
from loopjax.generation.draft_lengths import Tally
from loopjax.generation.hooks import token_state
from loopjax.generation.lockstep import draft, extended, redraft, run_in_full, run_tokens, verify
from loopjax.generation.sampling import Sampler
from loopjax.generation.state import (
    Alternatives,
    DecodeSettings,
    DecodeState,
    FirstState,
    PassResult,
    PerRow,
    RowSettings,
    TokenRecord,
)
from loopjax.halting.readouts import Exit
from loopjax.layers.cache import LayerCache
from loopjax.model.cache import Cache
from loopjax.model.cost import empty_cache
from loopjax.model.readout_scores import take_columns
from loopjax.recurrence.loop import first_carry
from loopjax.recurrence.plan import Plan


class Prompts(NamedTuple):
    """Requests that are read together. `first` is None unless one of them gives a state."""

    tokens: Int[Array, "batch width"]
    rows: RowSettings
    first: FirstState | None


@functools.partial(jax.jit, static_argnames="capacity")
def empty_state(settings: DecodeSettings, prompts: Prompts, capacity: int) -> DecodeState:
    """Rows that hold these prompts, none of which has been read."""
    model, (rows, width) = settings.model, prompts.tokens.shape
    cache, *draft_caches = (
        empty_cache(model.config, rows, capacity, loops, settings.reads_logits, settings.ahead)
        for loops in settings.cached_loops
    )
    token = jax.tree.map(jnp.zeros_like, token_state(model))
    observed = first_carry(settings.observe, token, Plan.fixed(settings.max_loops))
    zero, no = jnp.zeros(()), jnp.zeros(rows, bool)
    alternatives = Alternatives.zeros(settings.alternatives) if settings.alternatives else None
    record = TokenRecord(zero, zero, zero, observed, alternatives)
    state = DecodeState(
        tokens=jnp.pad(prompts.tokens, ((0, 0), (0, capacity - width))),
        lengths=prompts.rows.prompt_length,
        stopped=no,
        failed=no,
        tainted=no,
        record=_zeros_for_each(record, rows, capacity),
        rows=prompts.rows,
        first=prompts.first or FirstState(_zeros_for_each(token, rows, 1), restarts=~no),
        cache=cache,
        draft_cache=draft_caches[0] if draft_caches else None,
        draft_lengths=prompts.rows.prompt_length if draft_caches else None,
        contrast_cache=cache._replace(prelude=None, groups=()) if settings.contrasts else None,
    )
    if settings.reads_whole_prompts:
        features = jnp.zeros(model.config.width)
        end = PassResult(features, features if settings.contrasts else None, zero, token, observed)
        state = state._replace(prompt_end=_zeros_for_each(end, rows, 1))
    return _laid_out(state)


def _zeros_for_each(tree: PyTree, *counts: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(counts + jnp.shape(x), jnp.result_type(x)), tree)


@functools.partial(jax.jit, static_argnames="capacity")
def prefill(
    settings: DecodeSettings, prompts: Prompts, plan: Plan, exit: Exit | None, capacity: int
) -> DecodeState:
    state, lengths = empty_state(settings, prompts, capacity), prompts.rows.prompt_length
    batch = {"inputs": prompts.tokens, "prefix": lengths}
    # Mostly the last token is fed when decoding starts, and runs here only if others can see it.
    is_whole = settings.reads_whole_prompts
    waits = settings.model.config.visibility == "causal" and not is_whole
    live = jnp.arange(prompts.tokens.shape[1]) < lengths[:, None] - waits
    settings = settings if is_whole else dataclasses.replace(settings, observe=None)
    state, result = run_in_full(settings, state, batch, plan, exit, live)
    if is_whole:
        if settings.contrasts and result.first_features is None:  # Its rows have a weight of 0.
            result = result._replace(first_features=result.features)
        state = state._replace(prompt_end=take_columns(result, lengths[:, None] - 1))
    if state.draft_cache and settings.draft_plan:
        drafted = run_tokens(settings, state, batch, settings.draft_plan, state.draft_cache, live)
        state = state._replace(draft_cache=drafted.cache)
    return _laid_out(state)


@functools.partial(jax.jit, donate_argnames="state")
def add_first_tokens(
    settings: DecodeSettings, sampler: Sampler, state: DecodeState, limits: PerRow
) -> DecodeState:
    """To the rows that hold only a prompt, of which every token has been read."""
    assert state.prompt_end is not None
    wanted = state.unfinished(limits) & (state.lengths == state.rows.prompt_length)
    at = state.lengths[:, None] - 1
    state = extended(settings, sampler, state, state.prompt_end, limits, at, wanted[:, None])
    return _laid_out(state)


@functools.partial(jax.jit, donate_argnames="state")
def admit(state: DecodeState, row: int, prefilled: DecodeState, its_row: int) -> DecodeState:
    """A row goes on from one of those that were `prefilled`, whose capacity may be less."""

    def copy(into: Array, source: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(source, its_row, 1)
        return jax.lax.dynamic_update_slice_in_dim(into, part, row, 0)

    in_loop = _zeroed(state.in_loop, row)
    # By leaves, since a cache too short to be a ring is the start of one.
    leaves, structure = jax.tree.flatten(state._replace(in_loop=None))
    pairs = zip(leaves, jax.tree.leaves(prefilled), strict=True)
    state = jax.tree.unflatten(structure, [copy(*pair) for pair in pairs])
    return _laid_out(state._replace(in_loop=in_loop))


@functools.partial(jax.jit, donate_argnames="state")
def clear_row(state: DecodeState, row: int) -> DecodeState:
    return _laid_out(_zeroed(state, row))


def _zeroed(tree: PyTree, row: int) -> PyTree:
    return jax.tree.map(lambda x: x.at[row].set(jnp.zeros((), x.dtype)), tree)


class Until(NamedTuple):
    """Decoding ends after `rounds`, or once no more than `busy` rows are short of their ends."""

    limits: PerRow
    rounds: int
    busy: int


@functools.partial(jax.jit, donate_argnames="state")
def decode_in_lockstep(
    settings: DecodeSettings,
    sampler: Sampler,
    plan: Plan,
    exit: Exit | None,
    state: DecodeState,
    until: Until,
) -> tuple[DecodeState, Tally]:
    """Rows of another depth than this must have a limit of 0."""
    full, drafter = _prepared(settings, plan), _prepared(settings, settings.draft_plan)
    drafter = dataclasses.replace(drafter, observe=None)

    def one_round(before: DecodeState, tally: Tally) -> tuple[DecodeState, Tally]:
        drafted = draft(drafter, sampler, before, until.limits)
        state = verify(full, sampler, plan, exit, drafted, until.limits)
        if not settings.lookahead:
            return state, tally._replace(rounds=tally.rounds + 1)
        if state.draft_cache is not None:
            state = state._replace(draft_lengths=state.lengths)
        kept = jnp.maximum(state.lengths - before.lengths - 1, 0)
        refused = (kept < settings.lookahead) & state.unfinished(until.limits)
        return state, jax.tree.map(jnp.add, tally, Tally(1, kept.sum(), refused.sum()))  # type: ignore[arg-type]

    return _rounds(one_round, state, until)


@functools.partial(jax.jit, donate_argnames="state")
def catch_up(settings: DecodeSettings, state: DecodeState) -> DecodeState:
    drafter = dataclasses.replace(_prepared(settings, settings.draft_plan), observe=None)
    return _laid_out(redraft(drafter, state))


@functools.partial(jax.jit, donate_argnames="state")
def decode_at_own_depths(
    settings: DecodeSettings, sampler: Sampler, state: DecodeState, until: Until
) -> tuple[DecodeState, Tally]:
    """A round is counted whenever the rows have gained a token each, on average."""
    if settings.model.shares_prefix:  # Then the deepest plan holds every row's.
        settings = _prepared(settings, Plan.fixed(settings.max_loops))
    tokens, rows = state.lengths.sum(), state.unfinished(until.limits).sum()

    def one_round(state: DecodeState, _: Tally) -> tuple[DecodeState, Tally]:
        state = mixed_round(settings, sampler, state, until.limits)
        return state, Tally((state.lengths.sum() - tokens) // rows)  # type: ignore[arg-type]

    return _rounds(one_round, state, until)


def _rounds(
    one_round: Callable[[DecodeState, Tally], tuple[DecodeState, Tally]],
    state: DecodeState,
    until: Until,
) -> tuple[DecodeState, Tally]:
    def goes_on(carry: tuple[DecodeState, Tally]) -> Bool[Array, ""]:
        state, tally = carry
        return (tally.rounds < until.rounds) & (state.unfinished(until.limits).sum() > until.busy)

    state, tally = jax.lax.while_loop(goes_on, lambda x: one_round(*x), (state, Tally(0)))
    return _laid_out(state), jax.lax.with_sharding_constraint(tally, PartitionSpec())


def _prepared(settings: DecodeSettings, plan: Plan | None) -> DecodeSettings:
    """A copy for `plan` alone, whose cells compute once what is the same for every token."""
    if plan is not None:
        settings = dataclasses.replace(settings, model=settings.model.prepared(plan))
    return settings


def layouts(state: PyTree, tensor: int) -> PyTree:
    """Caches are split by row and head. The rest is whole on each device, for any host to read."""
    by_row = PartitionSpec(batch_axes())

    def of_cached(part: LayerCache | Array) -> PyTree:
        by_head = isinstance(part, LayerCache) and part.keys.shape[2] % tensor == 0
        layout = PartitionSpec(batch_axes(), None, TENSOR_AXIS) if by_head else by_row
        return jax.tree.map(lambda _: layout, part)

    def of_part(part: Cache | Array) -> PyTree:
        if not isinstance(part, Cache):
            return PartitionSpec()
        return jax.tree.map(of_cached, part, is_leaf=lambda x: isinstance(x, LayerCache))

    return jax.tree.map(of_part, state, is_leaf=lambda x: isinstance(x, Cache))


def _laid_out(state: DecodeState) -> DecodeState:
    tensor = jax.sharding.get_abstract_mesh().shape[TENSOR_AXIS]
    return jax.lax.with_sharding_constraint(state, layouts(state, tensor))
