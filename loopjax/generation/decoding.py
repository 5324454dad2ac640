"""The one decoder: prefill, then rounds that each add a token and any drafts that it confirms.

A token is a function of its logits and of a key that belongs to its position. A draft is kept when
the full model, given that key, chooses the same token, so speculation cannot change the output.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from loopjax.backend import BATCH_AXES, TENSOR_AXIS
from loopjax.generation.sampling import Sampler
from loopjax.halting.readouts import Exit
from loopjax.model.cache import Cache
from loopjax.model.controls import Controls
from loopjax.model.profile import empty_cache
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan

Tokens = Int[Array, "batch capacity"]
PerRow = Int[Array, " batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    """What stays the same while decoding. With a `lookahead` of 0 nothing is drafted."""

    model: LoopedTransformer
    plan: Plan
    sampler: Sampler
    is_stop: Bool[ArrayLike, " vocab"]
    draft_plan: Plan | None = None
    lookahead: int = dataclasses.field(default=0, metadata={"static": True})
    exit: Exit | None = None

    def controls(self, live: Bool[Array, "batch fed"], continues: bool) -> Controls:
        """Of a full-depth pass. Tokens that are not `live` hold no loop up."""
        return Controls(exit=self.exit, live=live, continues=continues)


class Decoding(NamedTuple):
    """A row's first `lengths` tokens are settled, and the caches are right for all but the last.

    Whatever lies beyond, padding or a refused draft, is overwritten before anything attends to it.
    """

    tokens: Tokens
    lengths: PerRow
    stopped: Bool[Array, " batch"]
    seeds: UInt32[Array, "batch 2"]
    cache: Cache
    # None where the draft's iterations are the first ones of the full run, and use their slots.
    draft_cache: Cache | None
    # The loops that it took to choose each token; in a model of several loops, their mean.
    depths: Float[Array, "batch capacity"]
    # Whether a row stopped because a token's logits were not finite.
    failed: Bool[Array, " batch"]


@functools.partial(jax.jit, static_argnames="capacity")
def prefill(
    decoder: Decoder,
    prompts: Int[Array, "batch width"],
    lengths: PerRow,
    seeds: UInt32[Array, "batch 2"],
    capacity: int,
) -> Decoding:
    model, (rows, width) = decoder.model, prompts.shape

    probes = decoder.exit is not None and decoder.exit.readout.reads_logits

    def filled(plan: Plan, controls: Controls) -> Cache:
        cache = empty_cache(model.config, rows, capacity, plan.max_loops, probes)
        return model.extend({"inputs": prompts, "prefix": lengths}, plan, cache, controls)[1]

    draft_plan = None if model.shares_prefix else decoder.draft_plan
    tokens = jnp.pad(prompts, ((0, 0), (0, capacity - width)))
    # The last token is fed when decoding starts, so it runs here only if the others can see it.
    live = jnp.arange(width) < lengths[:, None] - (model.config.visibility == "causal")
    full = filled(decoder.plan, decoder.controls(live, continues=False))
    caches = full, filled(draft_plan, Controls()) if draft_plan else None
    stopped, depths = jnp.zeros(rows, bool), jnp.zeros(tokens.shape)
    return _laid_out(Decoding(tokens, lengths, stopped, seeds, *caches, depths, stopped))


@functools.partial(jax.jit, donate_argnames="state")
def advance(decoder: Decoder, state: Decoding, limits: PerRow, rounds: int) -> Decoding:
    """Decodes until every row has stopped or is as long as its limit, for at most `rounds`."""
    full, drafter = _serving(decoder, decoder.plan), _serving(decoder, decoder.draft_plan)

    def unfinished(carry: tuple[int, Decoding]) -> Bool[Array, ""]:
        done, state = carry
        return (done < rounds) & (~state.stopped & (state.lengths < limits)).any()

    def one_round(carry: tuple[int, Decoding]) -> tuple[int, Decoding]:
        done, state = carry
        return done + 1, _verify(full, _draft(drafter, state), limits)

    return _laid_out(jax.lax.while_loop(unfinished, one_round, (0, state))[1])


def _serving(decoder: Decoder, plan: Plan | None) -> Decoder:
    """A copy for `plan` alone, whose cells compute once what is the same for every token."""
    decoder = jax.tree.map(lambda x: x, decoder)
    for cell in decoder.model.groups if plan else ():
        cell.prepare(plan)
    return decoder


def _draft(decoder: Decoder, state: Decoding) -> Decoding:
    """Writes `lookahead` guesses after each row's settled tokens."""
    plan, own_cache = decoder.draft_plan, state.draft_cache is not None
    if plan is None:
        return state
    # The last guess of a round is never fed, so a cache of the draft's own can be a token behind.
    window, plain = jnp.arange(-2 if own_cache else -1, 0), Controls(continues=True)

    def guess(ahead: Int[Array, ""], carry: tuple[Tokens, Cache]) -> tuple[Tokens, Cache]:
        tokens, cache = carry
        positions = jnp.maximum(state.lengths[:, None] + ahead + window, 0)
        chosen, cache, *_ = _predict(decoder, plan, tokens, positions, state.seeds, cache, 1, plain)
        return _write(tokens, positions[:, -1:] + 1, chosen), cache

    start = state.tokens, state.draft_cache or state.cache
    tokens, cache = jax.lax.fori_loop(0, decoder.lookahead, guess, start)
    if own_cache:
        return state._replace(tokens=tokens, draft_cache=cache)
    return state._replace(tokens=tokens, cache=cache)


def _verify(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """One full-depth pass. Its choices count up to the first that stops or differs from a guess."""
    count = decoder.lookahead + 1
    targets = state.lengths[:, None] + jnp.arange(count)
    wanted = (targets < limits[:, None]) & ~state.stopped[:, None]
    halting = decoder.controls(wanted, continues=True)
    chosen, cache, depths, finite = _predict(
        decoder, decoder.plan, state.tokens, targets - 1, state.seeds, state.cache, count, halting
    )
    stops = jnp.asarray(decoder.is_stop)[chosen] | ~finite
    breaks = stops | (chosen != _read(state.tokens, targets))
    kept = (breaks.cumsum(1) == breaks) & wanted
    return state._replace(
        tokens=_write(state.tokens, targets, chosen),
        lengths=state.lengths + kept.sum(1),
        stopped=state.stopped | (kept & stops).any(1),
        cache=cache,
        depths=_write(state.depths, targets, depths),
        failed=state.failed | (kept & ~finite).any(1),
    )


def _predict(
    decoder: Decoder,
    plan: Plan,
    tokens: Tokens,
    positions: Int[Array, "batch fed"],
    seeds: UInt32[Array, "batch 2"],
    cache: Cache,
    last: int,
    controls: Controls,
) -> tuple[Int[Array, "batch last"], Cache, Float[Array, "batch fed"], Bool[Array, "batch last"]]:
    """Feeds the tokens at `positions`, and chooses what follows each of the `last` ones.

    Also gives each token's depth, and whether the logits of each choice were finite.
    """
    model = decoder.model
    batch = {"inputs": _read(tokens, positions), "positions": positions}
    features, cache, exits = model.extend(batch, plan, cache, controls)
    depths = jnp.full(positions.shape, plan.loops, jnp.float32) if exits is None else exits.mean(0)

    def choose(logits: Array, seed: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return decoder.sampler(logits, jax.random.fold_in(key, position))

    choose_all = jax.vmap(jax.vmap(choose, in_axes=(0, None, 0)))
    logits = model.logits(features[:, -last:])
    chosen = choose_all(logits, seeds, positions[:, -last:])
    return chosen.astype(tokens.dtype), cache, depths, jnp.isfinite(logits).all(-1)


def _read(tokens: Tokens, positions: Int[Array, "batch count"]) -> Int[Array, "batch count"]:
    return jnp.take_along_axis(tokens, positions, axis=1, mode="clip")


def _write(tokens: Tokens, positions: Int[Array, "batch count"], values: Array) -> Tokens:
    return tokens.at[jnp.arange(len(tokens))[:, None], positions].set(values, mode="drop")


def _laid_out(state: Decoding) -> Decoding:
    """Caches are split by row and head. The rest is whole on each device, for any host to read."""
    tensor = jax.sharding.get_abstract_mesh().shape[TENSOR_AXIS]

    def constrain(x: Array) -> Array:
        spec = PartitionSpec()
        if x.ndim == 5:
            spec = PartitionSpec(None, BATCH_AXES, None if x.shape[2] % tensor else TENSOR_AXIS)
        return jax.lax.with_sharding_constraint(x, spec)

    return jax.tree.map(constrain, state)
