"""A loop that tokens leave. One that has left runs no layer, and serves its last keys and values.

The same code scores whole sequences and decodes. Without a decoder's cache, each layer's keys and
values are kept in a cache of one slot, which only running tokens write.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from loopjax import backend
from loopjax.halting.gates import take_share
from loopjax.halting.readouts import Exit
from loopjax.halting.tiles import over_columns, over_rows
from loopjax.model.block import Hidden
from loopjax.model.cache import StackCache, empty_cache
from loopjax.model.context import Context
from loopjax.model.network import Batch
from loopjax.model.reading import Reading, score_readings, take_columns
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan

if TYPE_CHECKING:
    from loopjax.model.transformer import LoopedTransformer

# A device's tile, in tokens and in columns. Larger ones multiply faster, and hold more idle tokens.
CPU_TILE, ACCELERATOR_TILE = (256, 64), (4096, 128)

# The loop's blocks, and the coda where a readout runs it after every iteration.
Caches = tuple[StackCache, StackCache]


class Tokens(NamedTuple):
    reading: Reading
    running: Bool[Array, "batch length"]
    depth: Int[Array, "batch length"]
    # The iteration after which a token leaves: the last, until its readout says otherwise.
    due: Int[Array, "batch length"]
    # A router's weighted sum of states.
    mixture: Hidden | None


class Given(NamedTuple):
    source: Hidden
    positions: Int[Array, "batch length"]
    # Gathered, as XLA would compute a tile's own table again for every head and layer.
    rotary: Float[Array, "batch length 2 1 half_head"] | None
    columns: Int[Array, "batch length"]
    mask: Bool[Array, "batch length keys"] | None
    decide_at: Int[Array, " batch"] | None


def run_until_exit(
    model: "LoopedTransformer",
    index: int,
    source: Hidden,
    state: Hidden,
    batch: Batch,
    context: Context,
    plan: Plan,
    caches: Caches,
) -> tuple[Hidden, Int[Array, "batch length"], Caches]:
    """Loop number `index`: each token's state and depth at its exit, and the caches.

    The batch has `exit`. It may mark with `live` the tokens that are not padding, and with
    `decide_at` the one position whose readout stops all of its row.
    """
    config, exit, decide_at = model.config, batch["exit"], batch.get("decide_at")
    rows, length = shape = source.shape[:2]
    decodes, by_row = caches[0] is not None, decide_at is not None
    tile_tokens, tile_columns = CPU_TILE if backend.platform() == "cpu" else ACCELERATOR_TILE
    # A user's block may mix tokens without attention, so it sees whole rows.
    columns = length if by_row or config.block else min(length, tile_columns)

    positions = jnp.broadcast_to(context.positions, shape)
    places = positions if decodes else jnp.broadcast_to(jnp.arange(length), shape)
    if (rotary := context.rotary) is not None:
        rotary = jnp.broadcast_to(jnp.moveaxis(rotary, 0, 2), (*shape, 2, *rotary.shape[3:]))
    given = Given(source, positions, rotary, places, _mask(context), decide_at)
    features = jnp.zeros_like(source) if exit.readout.reads_logits else None
    tokens = Tokens(
        Reading(state, features, jnp.ones(shape)),
        batch.get("live", jnp.ones(shape, bool)),
        jnp.zeros(shape, jnp.int32),
        jnp.full(shape, plan.loops, jnp.int32),
        jnp.zeros_like(source) if config.gate == "router" else None,
    )
    held = caches
    if not (decodes or by_row):
        empty = empty_cache(config, rows, length, 1, probes=exit.readout.reads_logits)
        held = empty.groups[index], empty.probe

    def step(carry: tuple[Tokens, Caches], tick: Tick) -> tuple[Tokens, Caches]:
        def on_tile(tokens: Tokens, given: Given, caches: Caches) -> tuple[Tokens, Caches]:
            return _iterate(model, index, exit, tick, plan, tokens, given, caches)

        def on_rows(carry: tuple[Tokens, Caches], given: Given) -> tuple[Tokens, Caches]:
            return over_columns(on_tile, carry[0], given, carry[1], carry[0].running, columns)

        def on_moved(carry: tuple[Tokens, Caches], given: Given) -> tuple[Tokens, Caches]:
            return _swap_slots(on_rows(_swap_slots(carry), given))

        if decodes:  # moving rows of a whole cache would cost more than it saves
            return on_rows(carry, given)
        work, size = carry[0].running.sum(1), max(1, tile_tokens // columns)
        shards = backend.row_shards(rows)
        return _swap_slots(over_rows(on_moved, _swap_slots(carry), given, work, size, shards))

    tokens, held = loop(step, (tokens, held), plan, until=lambda c: ~c[0].running.any()).state
    state = tokens.reading.state if tokens.mixture is None else tokens.mixture
    return state, tokens.depth, held if decodes else caches


def _mask(context: Context) -> Bool[Array, "batch length length"] | None:
    if context.segments is None:
        return context.mask
    same = context.segments[:, :, None] == context.segments[:, None]
    return same if context.mask is None else same & context.mask


def _swap_slots(carry: tuple[Tokens, Caches]) -> tuple[Tokens, Caches]:
    """Between a cache's layout and one with rows first. With one slot, nothing is copied."""
    return carry[0], jax.tree.map(lambda x: x.swapaxes(0, 1), carry[1])


def _iterate(
    model: "LoopedTransformer",
    index: int,
    exit: Exit,
    tick: Tick,
    plan: Plan,
    tokens: Tokens,
    given: Given,
    caches: Caches,
) -> tuple[Tokens, Caches]:
    """One iteration of a tile's running tokens."""
    before, running, group = tokens.reading, tokens.running, model.groups[index]
    context = Context(
        given.positions,
        None if given.rotary is None else jnp.moveaxis(given.rotary, 2, 0),
        mask=given.mask,
        columns=given.columns,
        running=running,
        slot=tick.iteration - 1,
        continues=True,
    )
    x, cache = model.iterate(index, before.state, given.source, tick, context, caches[0])
    features, probe = None, caches[1]
    if before.features is not None:
        features, probe = model.finish(x, context, probe)
    remaining, share = before.remaining, None
    if group.gate is not None:
        logit = group.gate_logit(x, tick.iteration, plan.loops)
        share, remaining = take_share(remaining, logit, jnp.asarray(False))
    now = Reading(x, features, remaining)

    pair: Any = now, before
    if given.decide_at is not None:
        pair = take_columns(pair, given.decide_at[:, None])
    score = score_readings(model, (exit.readout,), tick.iteration, *pair)[..., 0]
    reached = exit.readout.stops(score, exit.threshold)
    due = jnp.where(reached, jnp.minimum(tokens.due, tick.iteration + exit.delay), tokens.due)
    leaves = tick.iteration >= due

    mixture = tokens.mixture
    if mixture is not None and share is not None:
        mixture += jnp.where(leaves, before.remaining, share)[..., None] * x
    after = Tokens(now, running & ~leaves, tokens.depth + 1, due, mixture)
    return choose(running, after, tokens), (cache, probe)
