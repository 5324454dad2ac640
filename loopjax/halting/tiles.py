"""Runs a function on only the rows, or the tokens, that still have work, in tiles of one shape.

Nothing moves between devices: a tile takes as much from each shard of the batch.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from loopjax.backend import free_row_shards, shard_rows, within_shards

Changed = TypeVar("Changed")
Given = TypeVar("Given")
Shared = TypeVar("Shared")
# An index into the first axes of a shard's arrays. Past their end it reads zeros and writes none.
Places = tuple[Int[Array, "places ..."], ...]


def over_rows(
    function: Callable[[Changed, Given], Changed],
    changed: Changed,
    given: Given,
    work: Bool[Array, " batch"],
    size: int,
) -> Changed:
    """Gives `function` the rows that have work, `size` from each shard at a time."""
    shards = free_row_shards(len(work))
    if size * shards >= len(work):
        return function(changed, given)
    work = work.reshape(shards, -1)
    order = _first_ones(work, size)

    def one_tile(index: Int[Array, ""], changed: Changed) -> Changed:
        at = (_of_tile(order, index, size),)
        return _put(changed, at, function(*_take((changed, given), at)))

    return jax.lax.fori_loop(0, -(-work.sum(1).max() // size), one_tile, changed)


def over_strips(
    function: Callable[[Changed, Given, Shared, Int[Array, " strips"]], tuple[Changed, Shared]],
    changed: Changed,
    given: Given,
    shared: Shared,
    work: Bool[Array, "batch length"],
    shape: tuple[int, int],
) -> tuple[Changed, Shared]:
    """Cuts each row's tokens that have work into strips, of which a tile has `shape` per shard.

    Several may be of one row, so that a row with much work keeps no other waiting. `function` is
    given `shared` whole, and each strip's row within its shard. No strip comes in an earlier tile
    than one to its left, and those that end at about the same column share a tile.
    """
    (size, width), length, shards = shape, work.shape[1], free_row_shards(len(work))
    columns = _first_ones(work, width).reshape(shards, -1, width)
    rows_strips = -(-length // width)
    ends = jnp.where(columns < length, columns, -1).max(-1)
    order = jnp.argsort(jnp.where(ends < 0, length, ends), axis=1)
    order = _padded(order, size, order.shape[1])
    columns = jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=length))(columns, order)
    rows = jnp.minimum(order // rows_strips, len(work) // shards - 1)

    def one_tile(index: Int[Array, ""], carry: tuple[Changed, Shared]) -> tuple[Changed, Shared]:
        changed, shared = carry
        own_rows = _of_tile(rows, index, size)
        at = own_rows[:, None], _of_tile(columns, index, size)
        parts, shared = function(_take(changed, at), _take(given, at), shared, own_rows)
        return _put(changed, at, parts), shared

    count = (ends >= 0).sum(1).max()
    return jax.lax.fori_loop(0, -(-count // size), one_tile, (changed, shared))


def _first_ones(marks: Bool[Array, "rows length"], multiple: int) -> Int[Array, "rows padded"]:
    """Each row's marked places in their order, and then its length, up to a multiple."""
    length = marks.shape[1]
    return _padded(jnp.where(marks, jnp.arange(length), length).sort(1), multiple, length)


def _padded(x: Int[Array, "rows length"], multiple: int, value: int) -> Int[Array, "rows padded"]:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple)), constant_values=value)


def _of_tile(places: Int[Array, "shards _ ..."], index: Int[Array, ""], size: int) -> Array:
    return jax.lax.collapse(jax.lax.dynamic_slice_in_dim(places, index * size, size, 1), 0, 2)


def _take(tree: PyTree, at: Places) -> PyTree:
    def take(x: Array, at: Places) -> Array:
        return x.at[at].get(mode="fill", fill_value=0)

    return jax.tree.map(lambda x: shard_rows(within_shards(take, x, at)), tree)


def _put(tree: PyTree, at: Places, parts: PyTree) -> PyTree:
    def put(x: Array, at: Places, part: Array) -> Array:
        return x.at[at].set(part, mode="drop")

    return jax.tree.map(lambda x, part: shard_rows(within_shards(put, x, at, part)), tree, parts)
