"""The one decoder, as compiled programs: it reads prompts, puts them in rows, and adds tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int, UInt32

from loopjax.backend import BATCH_AXES, TENSOR_AXIS
from loopjax.generation.depth_batching import grounded, mixed_round, mixes_depths
from loopjax.generation.lockstep import draft, verify
from loopjax.generation.state import Decoder, Decoding, PerRow
from loopjax.layers.cache import LayerCache
from loopjax.model.controls import Controls
from loopjax.model.cost import empty_cache
from loopjax.recurrence.plan import Plan


def _empty(decoder: Decoder, rows: int, capacity: int) -> Decoding:
    config, no = decoder.model.config, jnp.zeros(rows, bool)
    cache, *own = (
        empty_cache(config, rows, capacity, plan.max_loops, decoder.probes)
        for plan in decoder.cached_plans
    )
    tokens, seeds = jnp.zeros((rows, capacity), jnp.int32), jnp.zeros((rows, 2), jnp.uint32)
    depths, lengths = jnp.zeros(tokens.shape), jnp.ones(rows, jnp.int32)
    state = Decoding(tokens, lengths, no, seeds, depths, no, cache, own[0] if own else None)
    return _starting(decoder, state)


def _starting(decoder: Decoder, state: Decoding) -> Decoding:
    return state if decoder.rules is None else state._replace(starts=state.lengths)


@functools.partial(jax.jit, static_argnames=("rows", "capacity"))
def vacant(decoder: Decoder, rows: int, capacity: int) -> Decoding:
    """Rows for `admit` to fill."""
    state = _empty(decoder, rows, capacity)
    return _laid_out(grounded(decoder, state) if mixes_depths(decoder, rows) else state)


@functools.partial(jax.jit, static_argnames=("capacity", "for_rows"))
def prefill(
    decoder: Decoder,
    prompts: Int[Array, "batch width"],
    lengths: PerRow,
    seeds: UInt32[Array, "batch 2"],
    capacity: int,
    for_rows: int = 1,
) -> Decoding:
    """The prompts may be on their way to a batch of `for_rows`, and then take its form."""
    model, (rows, width) = decoder.model, prompts.shape
    state, batch = _empty(decoder, rows, capacity), {"inputs": prompts, "prefix": lengths}
    # The last token is fed when decoding starts, so it runs here only if the others can see it.
    live = jnp.arange(width) < lengths[:, None] - (model.config.visibility == "causal")
    _, cache, _ = model.extend(
        batch, decoder.plan, state.cache, Controls(exit=decoder.exit, live=live)
    )
    tokens = state.tokens.at[:, :width].set(prompts)
    state = state._replace(tokens=tokens, lengths=lengths, seeds=seeds, cache=cache)
    state = _starting(decoder, state)
    if state.draft_cache and decoder.draft_plan:
        _, cache, _ = model.extend(batch, decoder.draft_plan, state.draft_cache, Controls())
        state = state._replace(draft_cache=cache)
    return _laid_out(grounded(decoder, state) if mixes_depths(decoder, for_rows) else state)


@functools.partial(jax.jit, donate_argnames="state")
def admit(state: Decoding, row: int, prefilled: Decoding, its_row: int) -> Decoding:
    """A row goes on from one of those that were `prefilled`, whose capacity may be less."""

    def copy(into: Array, source: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(source, its_row, 1)
        return jax.lax.dynamic_update_slice_in_dim(into, part, row, 0)

    return _laid_out(jax.tree.map(copy, state, prefilled))


@functools.partial(jax.jit, donate_argnames="state")
def advance(decoder: Decoder, state: Decoding, limits: PerRow, rounds: int, busy: int) -> Decoding:
    """Decodes for at most `rounds`, while more than `busy` rows are short of a stop or a limit."""
    full, drafter = _serving(decoder, decoder.plan), _serving(decoder, decoder.draft_plan)

    def goes_on(carry: tuple[int, Decoding]) -> Bool[Array, ""]:
        return (carry[0] < rounds) & (carry[1].unfinished(limits).sum() > busy)

    def one_round(carry: tuple[int, Decoding]) -> tuple[int, Decoding]:
        done, state = carry
        if state.flight is None:
            return done + 1, verify(full, draft(drafter, state, limits), limits)
        return done + 1, mixed_round(full, state, limits)

    return _laid_out(jax.lax.while_loop(goes_on, one_round, (0, state))[1])


def _serving(decoder: Decoder, plan: Plan | None) -> Decoder:
    """A copy for `plan` alone, whose cells compute once what is the same for every token."""
    decoder = jax.tree.map(lambda x: x, decoder)
    for cell in decoder.model.groups if plan else ():
        cell.prepare(plan)
    return decoder


def _is_cache(part: Any) -> bool:
    return isinstance(part, LayerCache)


def layouts(state: Decoding, tensor: int) -> Decoding:
    """Caches are split by row and head. The rest is whole on each device, for any host to read."""

    def layout(part: Any) -> Any:
        if not _is_cache(part):
            return PartitionSpec()
        heads = None if part.keys.shape[2] % tensor else TENSOR_AXIS
        return LayerCache(*[PartitionSpec(BATCH_AXES, None, heads)] * 2)  # type: ignore[arg-type]

    return jax.tree.map(layout, state, is_leaf=_is_cache)


def _laid_out(state: Decoding) -> Decoding:
    tensor = jax.sharding.get_abstract_mesh().shape[TENSOR_AXIS]
    return jax.lax.with_sharding_constraint(state, layouts(state, tensor))
