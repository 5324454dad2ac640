"""A loop that tokens leave, each when its own score says so. One that has left costs no work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from loopjax import backend
from loopjax.halting.readouts import Exit, Score
from loopjax.halting.tiles import over_columns, over_rows
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan

# A device's tile, in tokens and in columns. Larger ones multiply faster, and hold more idle tokens.
CPU_TILE, ACCELERATOR_TILE = (256, 64), (4096, 128)

# From a tile's state, inputs and running tokens, its rows' caches and the tick, to the tile's new
# state, its scores and those caches.
Step = Callable[[Any, Any, Bool[Array, "batch length"], Any, Tick], tuple[Any, Score, Any]]


class Tokens(NamedTuple):
    state: PyTree
    running: Bool[Array, "batch length"]
    depth: Int[Array, "batch length"]
    # The iteration after which a token leaves: the last, until its readout says otherwise.
    due: Int[Array, "batch length"]

    @classmethod
    def start(cls, state: PyTree, live: Bool[Array, "batch length"], plan: Plan) -> "Tokens":
        zeros = jnp.zeros(live.shape, jnp.int32)
        return cls(state, live, zeros, zeros + plan.loops)

    def after(self, state: PyTree, score: Score, exit: Exit) -> "Tokens":
        """Running tokens have made one more iteration, which gave this state and score."""
        depth, reached = self.depth + 1, exit.readout.stops(score, exit.threshold)
        due = jnp.where(reached, jnp.minimum(self.due, depth + exit.delay), self.due)
        return choose(self.running, Tokens(state, depth < due, depth, due), self)


def run_until_exit(
    step: Step,
    tokens: Tokens,
    inputs: PyTree,
    caches: PyTree,
    plan: Plan,
    exit: Exit,
    *,
    splits_rows: bool,
    moves_rows: bool,
) -> tuple[Tokens, PyTree]:
    """Runs `step` on tiles of the tokens that are still running.

    `inputs` begin with [batch, length], and `caches` with [batch, slots]. A tile holds part of a
    row only if it `splits_rows`, and only some of the rows if it `moves_rows`.
    """
    rows, length = tokens.running.shape
    tile_tokens, tile_columns = CPU_TILE if backend.platform() == "cpu" else ACCELERATOR_TILE
    columns = min(length, tile_columns) if splits_rows else length

    def iterate(carry: tuple[Tokens, PyTree], tick: Tick) -> tuple[Tokens, PyTree]:
        def on_tile(tokens: Tokens, inputs: PyTree, caches: PyTree) -> tuple[Tokens, PyTree]:
            state, score, caches = step(tokens.state, inputs, tokens.running, caches, tick)
            return tokens.after(state, score, exit), caches

        def on_rows(carry: tuple[Tokens, PyTree], inputs: PyTree) -> tuple[Tokens, PyTree]:
            return over_columns(on_tile, carry[0], inputs, carry[1], carry[0].running, columns)

        if not moves_rows:
            return on_rows(carry, inputs)
        work, size = carry[0].running.sum(1), max(1, tile_tokens // columns)
        shards = backend.free_row_shards(rows)
        return over_rows(on_rows, carry, inputs, work, size, shards)

    return loop(iterate, (tokens, caches), plan, until=lambda c: ~c[0].running.any()).state
