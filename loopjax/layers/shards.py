"""Indexes the rows of a batch without moving any between devices."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

from loopjax.backend import free_row_shards


def within_shards(function: Callable[..., Array], batch: Array, *others: PyTree) -> Array:
    """`function` is given each device's rows of `batch`, from 0, and its share of the others."""
    shards = free_row_shards(len(batch))
    if shards == 1:
        return function(batch, *others)
    parts = jax.tree.map(lambda x: x.reshape(shards, -1, *x.shape[1:]), (batch, *others))
    return jax.lax.collapse(jax.vmap(function)(*parts), 0, 2)
