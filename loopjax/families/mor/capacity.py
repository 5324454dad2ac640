"""Which tokens compete for a router's capacity: those of one example, and never its padding."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from loopjax.layers.context import Context
from loopjax.model.padding import Counts, Marked, tokens_before


def capacity(share: float, tokens: int) -> int:
    """The small term is for shares such as 2/3, whose floats fall just short."""
    return max(1, int(share * tokens + 1e-9))


class Examples(NamedTuple):
    """How the tokens of each row divide into examples."""

    live: Marked
    # Where each token's example starts, once its row is sorted by example.
    before: Counts
    is_packed: bool

    @classmethod
    def of(cls, context: Context, shape: tuple[int, ...]) -> "Examples":
        live = jnp.ones(shape, bool) if context.live is None else context.live
        return cls(live, tokens_before(context.examples, shape), context.examples is not None)

    def tally(self, marked: Marked) -> Counts:
        """For each token, how many tokens of its example are `marked`."""
        counted = jnp.int32(marked & self.live)
        if not self.is_packed:  # A sum is much quicker than a scatter.
            return jnp.broadcast_to(counted.sum(1, keepdims=True), counted.shape)

        def of_row(before: Array, marked: Array) -> Array:
            return jnp.zeros_like(before).at[before].add(marked)[before]

        return jax.vmap(of_row)(self.before, counted)

    def best(
        self,
        scores: Float[Array, "batch length"],
        candidates: Marked,
        shares: Sequence[float],
        iteration: Int[Array, ""],
    ) -> Marked:
        """The candidates with the highest scores, up to this iteration's share of each example."""
        sizes = range(scores.shape[1] + 1)
        table = np.array([[capacity(share, size) for size in sizes] for share in shares])
        places = jnp.asarray(table)[iteration - 1, self.tally(self.live)]
        order = jnp.lexsort((jnp.where(candidates, -scores, jnp.inf), self.before), axis=1)
        ranks = jnp.argsort(order, axis=1) - self.before
        return candidates & (ranks < places)
