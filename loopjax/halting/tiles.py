"""Runs a function on only the rows, or the columns, that still have work, in tiles of one shape."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from loopjax.backend import shard_rows

Changed = TypeVar("Changed")
Given = TypeVar("Given")
Shared = TypeVar("Shared")


def over_columns(
    function: Callable[[Changed, Given, Shared], tuple[Changed, Shared]],
    changed: Changed,
    given: Given,
    shared: Shared,
    work: Bool[Array, "batch length"] | Int[Array, "batch length"],
    size: int,
) -> tuple[Changed, Shared]:
    """Gives `function` each row's columns that have work, `size` at a time, and `shared` whole.

    Columns with the most work go first, and equals in their order. A tile is filled up with columns
    that have none, and past the end of a row with zeros; `function` must leave those as they are.
    """
    length = work.shape[1]
    if size >= length:
        return function(changed, given, shared)
    order = jnp.argsort(-work.astype(jnp.int32), axis=1, stable=True)
    order = jnp.pad(order, ((0, 0), (0, -length % size)), constant_values=length)

    def one_tile(index: Int[Array, ""], carry: tuple[Changed, Shared]) -> tuple[Changed, Shared]:
        changed, shared = carry
        columns = jax.lax.dynamic_slice_in_dim(order, index * size, size, axis=1)
        take = jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))
        put = jax.vmap(lambda x, at, part: x.at[at].set(part, mode="drop"))
        parts, given_parts = jax.tree.map(lambda x: take(x, columns), (changed, given))
        parts, shared = function(parts, given_parts, shared)
        return jax.tree.map(lambda x, part: put(x, columns, part), changed, parts), shared

    count = (work > 0).sum(1).max()
    return jax.lax.fori_loop(0, -(-count // size), one_tile, (changed, shared))


def over_rows(
    function: Callable[[Changed, Given], Changed],
    changed: Changed,
    given: Given,
    work: Int[Array, " batch"],
    size: int,
    shards: int,
) -> Changed:
    """Gives `function` the rows that have work, `size` from each shard at a time.

    Rows stay on their devices, and those with about as much work share a tile.
    """

    def split(tree: Changed) -> Changed:
        return jax.tree.map(lambda x: x.reshape(shards, -1, *x.shape[1:]), tree)

    def join(tree: Changed) -> Changed:
        return jax.tree.map(lambda x: shard_rows(x.reshape(-1, *x.shape[2:])), tree)

    def on_shards(changed: Changed, given: Given, _: None) -> tuple[Changed, None]:
        return split(function(join(changed), join(given))), None  # type: ignore[arg-type]

    changed, given, work = split((changed, given, work))  # type: ignore[arg-type, misc]
    return join(over_columns(on_shards, changed, given, None, work, size)[0])
