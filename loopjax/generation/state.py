"""What the decoder holds, and how a token is chosen and becomes part of its row.

A token is a function of its logits and of a key that belongs to its position. So neither
speculation nor a prompt's companions can change the output.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from loopjax.generation.rules import History, Rules
from loopjax.generation.sampling import Sampler
from loopjax.halting.readouts import Exit
from loopjax.layers.cache import Cache
from loopjax.layers.linear import Hidden
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan

Ids = Int[Array, "batch capacity"]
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
    rules: Rules | None = None

    @property
    def probes(self) -> bool:
        """Whether the coda runs after every iteration, and so has a slot for each."""
        return self.exit is not None and self.exit.readout.reads_logits

    @property
    def cached_plans(self) -> list[Plan]:
        """A draft needs no cache if its iterations are the first ones of the full run."""
        own = self.draft_plan is not None and not self.model.shares_prefix
        return [self.plan, self.draft_plan] if own else [self.plan]  # type: ignore[list-item]


class Decoding(NamedTuple):
    """A row's first `lengths` tokens are settled, and the caches are right for all but the last.

    Whatever lies beyond, such as padding, a refused draft or an earlier prompt, is overwritten
    before anything attends to it.
    """

    tokens: Ids
    lengths: PerRow
    stopped: Bool[Array, " batch"]
    seeds: UInt32[Array, "batch 2"]
    # The loops that it took to choose each token; in a model of several loops, their mean.
    depths: Float[Array, "batch capacity"]
    # Whether a row stopped because a token's logits were not finite.
    failed: Bool[Array, " batch"]
    cache: Cache
    draft_cache: Cache | None = None
    # Under depth batching, each row's token that is on its way through the loop.
    flight: Any = None
    # For the decoder's rules, if it has any: the length of each row's prompt.
    starts: PerRow | None = None

    def unfinished(self, limits: PerRow) -> Bool[Array, " batch"]:
        return ~self.stopped & (self.lengths < limits)


class Choice(NamedTuple):
    tokens: Int[Array, "batch count"]
    finite: Bool[Array, "batch count"]


def choose_tokens(
    decoder: Decoder,
    features: Hidden,
    state: Decoding,
    limits: PerRow,
    positions: Int[Array, "batch count"],
) -> Choice:
    """What follows the tokens at `positions`."""

    def choose(logits: Array, seed: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return decoder.sampler(logits, jax.random.fold_in(key, position))

    logits = decoder.model.logits(features)
    finite = jnp.isfinite(logits).all(-1)
    if decoder.rules is not None:
        ruled = functools.partial(decoder.rules, is_stop=decoder.is_stop)
        history = History(state.tokens, positions + 1, state.starts, limits)  # type: ignore[arg-type]
        by_position: Any = History(None, 0, None, None)  # type: ignore[arg-type]
        logits = jax.vmap(jax.vmap(ruled, in_axes=(0, by_position)))(logits, history)
    chosen = jax.vmap(jax.vmap(choose, in_axes=(0, None, 0)))(logits, state.seeds, positions)
    return Choice(chosen.astype(jnp.int32), finite)


def settle(
    decoder: Decoder,
    state: Decoding,
    choice: Choice,
    depths: Float[Array, "batch count"],
    wanted: Bool[Array, "batch count"],
) -> Decoding:
    """Adds each row's wanted choices, up to the first that stops or differs from a guess."""
    targets = state.lengths[:, None] + jnp.arange(wanted.shape[1])
    stops = jnp.asarray(decoder.is_stop)[choice.tokens] | ~choice.finite
    breaks = stops | (choice.tokens != read_at(state.tokens, targets))
    kept = (breaks.cumsum(1) == breaks) & wanted
    return state._replace(
        tokens=write_at(state.tokens, targets, choice.tokens),
        lengths=state.lengths + kept.sum(1),
        stopped=state.stopped | (kept & stops).any(1),
        depths=write_at(state.depths, targets, depths),
        failed=state.failed | (kept & ~choice.finite).any(1),
    )


def read_at(tokens: Ids, positions: Int[Array, "batch count"]) -> Int[Array, "batch count"]:
    return jnp.take_along_axis(tokens, positions, axis=1, mode="clip")


def write_at(rows: Array, positions: Int[Array, "batch count"], values: Array) -> Array:
    return rows.at[jnp.arange(len(rows))[:, None], positions].set(values, mode="drop")
