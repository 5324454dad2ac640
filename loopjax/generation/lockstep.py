"""A round in which rows of one depth go through the model together, with any drafts to confirm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from loopjax.generation.contrast import forward_with_first
from loopjax.generation.hooks import EachToken
from loopjax.generation.sampling import Sampler
from loopjax.generation.state import (
    DecodeSettings,
    DecodeState,
    Ids,
    PassResult,
    PerRow,
    Positions,
    append_tokens,
    choose_tokens,
    read_at,
    write_at,
)
from loopjax.halting.readouts import Exit
from loopjax.model.cache import Cache
from loopjax.model.output import Output
from loopjax.model.spec import RunSpec
from loopjax.recurrence.plan import Plan

# The tokens of each row that a draft which has fallen behind reads in one pass.
REDRAFTED = 16


def run_tokens(
    settings: DecodeSettings,
    state: DecodeState,
    batch: dict[str, Array],
    plan: Plan,
    cache: Cache,
    live: Bool[Array, "batch count"] | None = None,
) -> Output:
    """A draft's pass, on whichever cache it uses."""
    return settings.model.forward(batch, _spec(settings, state, batch, plan).but(live=live), cache)


def run_in_full(
    settings: DecodeSettings,
    state: DecodeState,
    batch: dict[str, Array],
    plan: Plan,
    exit: Exit | None,
    live: Bool[Array, "batch count"],
) -> tuple[DecodeState, PassResult]:
    """A pass at full depth, and the rows with their new caches."""
    model, spec = settings.model, _spec(settings, state, batch, plan).but(depth=exit, live=live)
    if not settings.contrasts or exit is not None:  # No request has both.
        output, first, held = model.forward(batch, spec, state.cache), None, state.contrast_cache
    else:
        assert state.contrast_cache is not None
        caches = state.cache, state.contrast_cache
        output, first, held = forward_with_first(model, batch, spec, *caches)
    exits = output.exit_loops
    depths = jnp.full(live.shape, plan.loops, float) if exits is None else exits.mean(0)
    result = PassResult(output.features, first, depths, output.state, output.observed)
    return state._replace(cache=output.cache, contrast_cache=held), result


def _spec(
    settings: DecodeSettings, state: DecodeState, batch: dict[str, Array], plan: Plan
) -> RunSpec:
    """From each row's first state. Tokens with `positions` go on from the cache."""
    rows, count = batch["inputs"].shape
    continues = "positions" in batch
    positions = batch["positions"] if continues else jnp.tile(jnp.arange(count), (rows, 1))
    edit, observe = (
        None if hook is None else EachToken(hook, positions, state.rows.prompt_length)
        for hook in (settings.edit, settings.observe)
    )
    first, restarts = state.first.of_tokens(count), state.first.restarts
    return RunSpec(plan, None, edit, observe, first, restarts, continues=continues)


def tokens_at(tokens: Ids, positions: Positions) -> dict[str, Array]:
    return {"inputs": read_at(tokens, positions), "positions": positions}


def draft(
    settings: DecodeSettings, sampler: Sampler, state: DecodeState, limits: PerRow
) -> DecodeState:
    """Writes `lookahead` guesses after each row's final tokens."""
    plan, own_cache = settings.draft_plan, state.draft_cache is not None
    if plan is None or not settings.lookahead:
        return state
    # The last guess of a round is never fed, so a cache of the draft's own can be a token behind.
    window = jnp.arange(-2 if own_cache else -1, 0)

    def guess(ahead: Int[Array, ""], carry: tuple[Ids, Cache]) -> tuple[Ids, Cache]:
        tokens, cache = carry
        positions = jnp.maximum(state.lengths[:, None] + ahead + window, 0)
        output = run_tokens(settings, state, tokens_at(tokens, positions), plan, cache)
        drafted, last = state._replace(tokens=tokens), positions[:, -1:]
        chosen = choose_tokens(settings, sampler, output.features[:, -1:], drafted, limits, last)
        return write_at(tokens, last + 1, chosen.tokens), output.cache

    start = state.tokens, state.draft_cache or state.cache
    tokens, cache = jax.lax.fori_loop(0, settings.lookahead, guess, start)
    if own_cache:
        return state._replace(tokens=tokens, draft_cache=cache)
    return state._replace(tokens=tokens, cache=cache)


def redraft(settings: DecodeSettings, state: DecodeState) -> DecodeState:
    """Gives the draft's own cache the tokens that were decoded without it."""
    plan = settings.draft_plan
    assert plan is not None and state.draft_lengths is not None
    first = jnp.maximum(state.draft_lengths - 2, state.rows.prompt_length - 1)

    def read(part: Int[Array, ""], cache: Cache) -> Cache:
        positions = first[:, None] + part * REDRAFTED + jnp.arange(REDRAFTED)
        # A row that has caught up would otherwise go on, and overwrite what its window holds.
        batch, live = tokens_at(state.tokens, positions), positions < state.lengths[:, None]
        return run_tokens(settings, state, batch, plan, cache, live).cache

    parts = -(-(state.lengths - 1 - first).max() // REDRAFTED)
    cache = jax.lax.fori_loop(0, parts, read, state.draft_cache)
    return state._replace(draft_cache=cache, draft_lengths=state.lengths)


def verify(
    settings: DecodeSettings,
    sampler: Sampler,
    plan: Plan,
    exit: Exit | None,
    state: DecodeState,
    limits: PerRow,
) -> DecodeState:
    """One full-depth pass over each row's last final token and its guesses."""
    positions = state.lengths[:, None] + jnp.arange(-1, settings.lookahead)
    wanted = (positions + 1 < limits[:, None]) & ~state.stopped[:, None]
    batch = tokens_at(state.tokens, positions)
    state, result = run_in_full(settings, state, batch, plan, exit, wanted)
    return extended(settings, sampler, state, result, limits, positions, wanted)


def extended(
    settings: DecodeSettings,
    sampler: Sampler,
    state: DecodeState,
    result: PassResult,
    limits: PerRow,
    positions: Positions,
    wanted: Bool[Array, "batch count"],
) -> DecodeState:
    """With the tokens that follow the `wanted` ones at `positions`."""
    features, first = result.features, result.first_features
    chosen = choose_tokens(settings, sampler, features, state, limits, positions, first)
    return append_tokens(state, chosen, wanted, result.depths, result.state, result.observed)
