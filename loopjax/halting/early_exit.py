"""A loop that tokens leave, each when its own score says so. One that has left costs no work."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from loopjax import backend
from loopjax.halting.readouts import Exit, Score
from loopjax.halting.tiles import over_rows, over_strips
from loopjax.recurrence.loop import Tick, loop
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan


class Tile(NamedTuple):
    """Bounds on a device's tokens. More of them multiply faster, and more are then idle."""

    least: int
    most: int
    # The most columns in a strip. Each strip reads its row's keys for itself.
    strip: int


CPU_TILE, ACCELERATOR_TILE = Tile(128, 256, 64), Tile(512, 4096, 128)
# Within those bounds, a batch has so many tiles and a row so many strips, or none could be skipped.
FEWEST_TILES, FEWEST_STRIPS, NARROWEST_STRIP = 4, 16, 8

Rows = Int[Array, " batch"] | None
# From a tile's state, inputs and running tokens, the caches, the tick and any strips' rows in those
# caches, to the tile's new state, its scores and the caches.
Step = Callable[[Any, Any, Bool[Array, "batch length"], Any, Tick, Rows], tuple[Any, Score, Any]]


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

    `inputs` begin with [batch, length], and `caches` with [batch]. If it `splits_rows`, a tile is
    of strips, and the caches stay where they are. Or else, if it `moves_rows`, it is of whole rows
    with their caches.
    """
    rows, length = tokens.running.shape
    tile = CPU_TILE if backend.platform() == "cpu" else ACCELERATOR_TILE
    own_tokens = rows // backend.free_row_shards(rows) * length
    size = int(np.clip(own_tokens // FEWEST_TILES, tile.least, tile.most))
    wanted = max(NARROWEST_STRIP, length // FEWEST_STRIPS)
    width = min(length, tile.strip, 1 << int(math.log2(wanted)))

    def iterate(carry: tuple[Tokens, PyTree], tick: Tick) -> tuple[Tokens, PyTree]:
        def on_tile(
            tokens: Tokens, inputs: PyTree, caches: PyTree, rows: Rows = None
        ) -> tuple[Tokens, PyTree]:
            state, score, caches = step(tokens.state, inputs, tokens.running, caches, tick, rows)
            return tokens.after(state, score, exit), caches

        def on_rows(carry: tuple[Tokens, PyTree], inputs: PyTree) -> tuple[Tokens, PyTree]:
            return on_tile(carry[0], inputs, carry[1])

        tokens, caches = carry
        if splits_rows and own_tokens > size:
            shape = size // width, width
            return over_strips(on_tile, tokens, inputs, caches, tokens.running, shape)
        if moves_rows:
            count = max(1, tile.most // length)
            return over_rows(on_rows, carry, inputs, tokens.running.any(1), count)
        return on_rows(carry, inputs)

    return loop(iterate, (tokens, caches), plan, until=lambda c: ~c[0].running.any()).state
