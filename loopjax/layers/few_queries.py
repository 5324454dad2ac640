"""Attention of a few queries over a cache, in the form that a GPU's compiler reads in place.

For a matmul it first copies the iteration's slot out of the cache, which triples the traffic that
bounds decoding. It fuses that slice into sums of products, if they are written as they are here.
"""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Bool, Float, Int

from loopjax.layers.cache import LayerCache

# For each head of keys. With more, the tensor cores are worth the copy.
MOST_QUERIES = 16
# Values are summed a block of keys at a time, or one row would give the GPU too few sums to share.
KEY_BLOCK = 64
# To sum more, the compiler may want the blocks' axis last, and transpose all values for that.
MOST_BLOCKS = 16


def attend_in_place(
    q: Float[Array, "batch heads length head"],
    cache: LayerCache,
    slot: Int[Array, ""] | int,
    visible: Bool[Array, "#batch length capacity"],
) -> Float[Array, "batch heads length head"]:
    rows, slots, kv_heads, capacity, head = cache.keys.shape
    size = math.gcd(capacity, max(KEY_BLOCK, 1 << ((capacity - 1) // MOST_BLOCKS).bit_length()))
    # Axes are [batch, 1, kv_heads, query, block, key, head]. Dropping the slot's axis of 1 would
    # have the compiler transpose whole caches.
    k, v = (
        jax.lax.dynamic_index_in_dim(x.reshape(rows, slots, kv_heads, 1, -1, size, head), slot, 1)
        for x in cache
    )
    queries = q.reshape(rows, 1, kv_heads, -1, 1, 1, head).astype(jnp.float32)
    count = queries.shape[3]
    visible = jnp.tile(visible, (1, count // q.shape[2], 1))
    visible = visible.reshape(len(visible), 1, 1, count, -1, size)

    # Each query is a sum of its own, and the barriers keep them so: siblings share one read.
    scores = [(query * k).sum(-1) for query in jnp.split(queries, count, 3)]
    joined = jnp.concatenate(optimization_barrier(scores), 3)
    weights = jax.nn.softmax(jnp.where(visible, joined, jnp.finfo(jnp.float32).min), (-2, -1))
    parts = [(w[..., None] * v).sum(-2) for w in optimization_barrier(jnp.split(weights, count, 3))]
    return jnp.concatenate(optimization_barrier(parts), 3).sum(-2).astype(q.dtype).reshape(q.shape)
