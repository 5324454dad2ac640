"""A round in which all rows go through the model together, with any drafts that it confirms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from loopjax.generation.state import (
    Decoder,
    Decoding,
    Ids,
    PerRow,
    choose_tokens,
    read_at,
    settle,
    write_at,
)
from loopjax.layers.cache import Cache
from loopjax.model.controls import Controls


def draft(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """Writes `lookahead` guesses after each row's settled tokens."""
    plan, own_cache = decoder.draft_plan, state.draft_cache is not None
    if plan is None:
        return state
    # The last guess of a round is never fed, so a cache of the draft's own can be a token behind.
    window = jnp.arange(-2 if own_cache else -1, 0)

    def guess(ahead: Int[Array, ""], carry: tuple[Ids, Cache]) -> tuple[Ids, Cache]:
        tokens, cache = carry
        positions = jnp.maximum(state.lengths[:, None] + ahead + window, 0)
        batch = {"inputs": read_at(tokens, positions), "positions": positions}
        features, cache, _ = decoder.model.extend(batch, plan, cache, Controls(continues=True))
        drafted = state._replace(tokens=tokens)
        choice = choose_tokens(decoder, features[:, -1:], drafted, limits, positions[:, -1:])
        return write_at(tokens, positions[:, -1:] + 1, choice.tokens), cache

    start = state.tokens, state.draft_cache or state.cache
    tokens, cache = jax.lax.fori_loop(0, decoder.lookahead, guess, start)
    if own_cache:
        return state._replace(tokens=tokens, draft_cache=cache)
    return state._replace(tokens=tokens, cache=cache)


def verify(decoder: Decoder, state: Decoding, limits: PerRow) -> Decoding:
    """One full-depth pass over each row's last settled token and its guesses."""
    positions = state.lengths[:, None] + jnp.arange(-1, decoder.lookahead)
    wanted = (positions + 1 < limits[:, None]) & ~state.stopped[:, None]
    batch = {"inputs": read_at(state.tokens, positions), "positions": positions}
    controls = Controls(exit=decoder.exit, live=wanted, continues=True)
    features, cache, exits = decoder.model.extend(batch, decoder.plan, state.cache, controls)
    depths = jnp.full(wanted.shape, decoder.plan.loops, float) if exits is None else exits.mean(0)
    choice = choose_tokens(decoder, features, state, limits, positions)
    return settle(decoder, state._replace(cache=cache), choice, depths, wanted)
