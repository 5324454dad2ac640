"""Attention over a decoder's cache. Taking keys out of it is a copy, so it takes few."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from loopjax import backend
from loopjax.backend import within_shards
from loopjax.layers.cache import LayerCache
from loopjax.layers.few_queries import MOST_QUERIES, attend_in_place
from loopjax.layers.fused_attention import Queries
from loopjax.layers.kernels import HIDDEN, Mix, attend

ByHead = Float[Array, "batch heads length head"]
Block = Float[Array, "batch kv_heads keys head"]
Visible = Bool[Array, "#batch length capacity"]
Index = Int[Array, ""] | int

KEY_BLOCK, ACCELERATOR_KEY_BLOCK = 64, 512
# One loop over the rows would keep to one core, and read memory at a part of its speed.
ROW_LOOPS = 2
# Of a CPU's widest vector of float32.
LANES = 16
# For one token, the most scores in a block. XLA would hand a larger sum to a library, as a call.
MOST_SCORES = 128
MOST_SHARING = 4


def cached_attention(
    q: Queries,
    cache: LayerCache,
    slot: Index,
    visible: Visible,
    rows: Int[Array, " batch"] | None = None,
) -> Queries:
    """Each row of queries reads its own row of the cache, or else the one that `rows` gives."""
    q, (_, _, kv_heads, capacity, _) = q.swapaxes(1, 2), cache.keys.shape
    if rows is not None:
        return _of_other_rows(q, cache, rows, slot, visible).swapaxes(1, 2)
    if backend.platform() == "gpu" and q.shape[1] // kv_heads * q.shape[2] <= MOST_QUERIES:
        return attend_in_place(q, cache, slot, visible).swapaxes(1, 2)
    if backend.platform() != "cpu" or capacity <= KEY_BLOCK:
        k, v = cache.keys[:, slot], cache.values[:, slot]
        return attend(q, k, v, visible).mean(q).swapaxes(1, 2)
    return _of_own_rows(q, cache, slot, visible).swapaxes(1, 2)


def _of_other_rows(
    q: ByHead, cache: LayerCache, rows: Int[Array, " batch"], slot: Index, visible: Visible
) -> ByHead:
    def read(x: Array, start: Index, size: int) -> Block:
        of_row = jax.vmap(lambda x, row: _block(row, 1, slot, x, start, size)[0], (None, 0))
        return within_shards(of_row, x, rows)

    size = KEY_BLOCK if backend.platform() == "cpu" else ACCELERATOR_KEY_BLOCK
    return _by_key_blocks(q, cache, visible, read, size, attend)


@jax.custom_batching.custom_vmap
def _of_own_rows(q: ByHead, cache: LayerCache, slot: Index, visible: Visible) -> ByHead:
    return _from_row(0, q, cache, slot, visible)


@_of_own_rows.def_vmap
def _row_by_row(size: int, mapped: list[PyTree], *arguments: PyTree) -> tuple[Array, bool]:
    """Rows that are refilled differ in length, and mapped together each would read the longest."""
    q, cache, slot, visible = jax.tree.map(
        lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *jnp.shape(x))),
        list(arguments),
        mapped,
    )
    count, cache = q.shape[1], jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), cache)

    def of_row(row: Index) -> ByHead:
        return _from_row(row * count, q[row], cache, slot[row], visible[row])

    parts = jnp.array_split(jnp.arange(size), min(size, ROW_LOOPS))
    return jnp.concatenate([jax.lax.map(of_row, rows) for rows in parts]), True


def _from_row(first: Index, q: ByHead, cache: LayerCache, slot: Index, visible: Visible) -> ByHead:
    rows, heads, length, _ = q.shape
    read = functools.partial(_block, first, rows, slot)
    # Queries that share their keys are enough for a matmul.
    if rows * length > 1 or heads > MOST_SHARING * cache.keys.shape[2]:
        return _by_key_blocks(q, cache, visible, read, KEY_BLOCK, attend)
    size = min(KEY_BLOCK, 1 << int(math.log2(max(1, MOST_SCORES // heads))))
    return _by_key_blocks(q, cache, visible, read, size, _attend_by_halves)


def _block(row: Index, rows: int, slot: Index, x: Array, start: Index, size: int) -> Block:
    _, _, kv_heads, _, head = x.shape
    return jax.lax.dynamic_slice(x, (row, slot, 0, start, 0), (rows, 1, kv_heads, size, head))[:, 0]


def _by_key_blocks(
    q: ByHead,
    cache: LayerCache,
    visible: Visible,
    read: Callable[[Array, Index, int], Block],
    size: int,
    kernel: Callable[[ByHead, Block, Block, Visible], Mix],
) -> ByHead:
    """It reads `size` keys at a time, and only as far as any query sees."""
    _, _, kv_heads, capacity, head = cache.keys.shape
    size = min(size, capacity)

    def add_block(index: Int[Array, ""], before: Mix) -> Mix:
        start = jnp.minimum(index * size, capacity - size)
        k, v = (read(x, start, size) for x in cache)
        unread = start + jnp.arange(size) >= index * size
        seen = jax.lax.dynamic_slice_in_dim(visible, start, size, axis=2) & unread
        return before.joined(kernel(q, k, v, seen))

    zeros = backend.as_matrix(jnp.zeros(q.shape).reshape(len(q), kv_heads, -1, head))
    nothing = Mix(zeros, zeros[..., :1], zeros[..., :1] + HIDDEN)
    last = jnp.where(visible, jnp.arange(capacity), 0).max()
    return jax.lax.fori_loop(0, last // size + 1, add_block, nothing).mean(q)


def _attend_by_halves(q: ByHead, k: Block, v: Block, visible: Visible) -> Mix:
    """For one token on a CPU, where XLA makes scalar code of so small a matmul, and of a sum.

    It makes vector code of adding an array's halves, and reads the keys in place for it.
    """
    batch, heads, _, head = q.shape
    # Axes are [batch, kv_heads, query, key, head].
    queries = q.reshape(batch, k.shape[1], -1, 1, head).astype(jnp.float32)
    scores = _sum_by_halves(queries * k[:, :, None], -1, LANES)
    scores = jnp.where(jnp.tile(visible, (1, heads // k.shape[1], 1))[:, None], scores, HIDDEN)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    values = _sum_by_halves(weights[..., None] * v[:, :, None], -2, 1)
    return Mix(*map(backend.as_matrix, (values, weights.sum(-1, keepdims=True), top)))


def _sum_by_halves(x: Array, axis: int, least: int) -> Array:
    while x.shape[axis] > least and x.shape[axis] % 2 == 0:
        x = jnp.add(*jnp.split(x, 2, axis))
    return x.sum(axis)
