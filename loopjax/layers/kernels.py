"""Attention in each backend's fastest form. All take queries that are already scaled."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from loopjax import backend
from loopjax.layers.context import Reach, WholeRow, last_columns
from loopjax.layers.fused_attention import Keys, Queries, Segments, fastest_kernel, fused_attention
from loopjax.layers.matmul import float32_einsum
from loopjax.layers.remat import kept

QUERY_BLOCK = 64
MAX_QUERY_BLOCKS = 8
# For one row. A block of queries that has more is taken in parts, one after another.
MOST_BLOCK_SCORES = 2**25
HIDDEN = -1e30


class Mix(NamedTuple):
    """Float32 sums of weighted values and of weights, with each query's `top` score weighing 1.

    Dividing last spares a sweep over the scores, and lets blocks of keys be joined.
    """

    values: Float[Array, "*queries head"]
    weight: Float[Array, "*queries 1"]
    top: Float[Array, "*queries 1"]

    def joined(self, other: "Mix") -> "Mix":
        top = jnp.maximum(self.top, other.top)
        a, b = jnp.exp(self.top - top), jnp.exp(other.top - top)
        return Mix(a * self.values + b * other.values, a * self.weight + b * other.weight, top)

    def mean(self, like: Array) -> Array:
        # A CPU divides several times more slowly than it multiplies.
        return (self.values * (1 / self.weight)).astype(like.dtype).reshape(like.shape)


def parallel_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments = None,
    mask: Bool[Array, "batch length length"] | None = None,
    kernel: str = "auto",
    reach: Reach = None,
    window: int | None = None,
) -> Queries:
    """Each query sees the keys up to its `reach` or else its own, as far back as `window`."""
    if window and window >= q.shape[1]:
        window = None
    if kernel == "auto":
        kernel = fastest_kernel(q)
    last = None
    if reach is not None and not isinstance(reach, WholeRow):
        last = reach
    if kernel == "xla" or mask is not None:
        return _blocked(q, k, v, segments, mask, last_columns(reach), window)
    return fused_attention(kernel, q, k, v, segments, last, causal=reach is None, window=window)


def masked_attention(
    q: Queries, k: Keys, v: Keys, visible: Bool[Array, "#batch length keys"]
) -> Queries:
    """For some of a row's queries, against all of its keys. It has a gradient."""
    q, k, v = (kept(x.swapaxes(1, 2)) for x in (q, k, v))
    return attend(q, k, v, visible).mean(q).swapaxes(1, 2)


def attention_weights(
    q: Queries, k: Keys, visible: Bool[Array, "#batch length keys"]
) -> Float[Array, "batch heads length keys"]:
    """What each query gives to each key, for looking at."""
    k = k.repeat(q.shape[2] // k.shape[2], axis=2)
    scores = float32_einsum("bqhd,bkhd->bhqk", q, k)
    return jax.nn.softmax(scores, where=visible[:, None])


def attend(
    q: Float[Array, "batch heads length head"],
    k: Float[Array, "batch kv_heads keys head"],
    v: Float[Array, "batch kv_heads keys head"],
    visible: Bool[Array, "#batch length keys"],
) -> Mix:
    batch, heads, length, head = q.shape
    sharing = heads // k.shape[1]
    scores = float32_einsum("bhqd,bhkd->bhqk", q.reshape(batch, -1, sharing * length, head), k)
    scores = jnp.where(jnp.tile(visible, (1, sharing, 1))[:, None], scores, HIDDEN)
    rows = backend.as_matrix(scores)
    top = kept(jax.lax.stop_gradient(rows.max(-1, keepdims=True)))
    weights = jnp.exp(rows - top)
    mixed = float32_einsum("bhqk,bhkd->bhqd", weights.reshape(scores.shape).astype(v.dtype), v)
    return Mix(kept(backend.as_matrix(mixed)), kept(weights.sum(-1, keepdims=True)), top)


def _blocked(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    mask: Array | None,
    reach: Array | None,
    window: int | None,
) -> Queries:
    """A causal block of queries reads only the keys that it may see, and so skips most others."""
    length, columns = q.shape[1], jnp.arange(q.shape[1])
    visible = columns <= (columns[None] if reach is None else reach)[..., None]
    if window:
        visible &= columns > columns[:, None] - window
    if segments is not None:
        visible &= segments[:, :, None] == segments[:, None]
    if mask is not None:
        visible &= mask
    q, k, v = (kept(x.swapaxes(1, 2)) for x in (q, k, v))
    size = -(-length // min(max(1, length // QUERY_BLOCK), MAX_QUERY_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        first = max(0, start - window + 1) if window else 0
        rows = slice(start, start + size)
        keys = slice(first, start + size if reach is None else length)
        seen = visible[:, rows, keys]
        blocks.append(_in_parts(q[:, :, rows], k[:, :, keys], v[:, :, keys], seen))
    return jnp.concatenate(blocks, axis=2).swapaxes(1, 2)


def held_scores(heads: int, length: int) -> int:
    """About how many `_blocked` holds at once for one row. The share is the CPU compiler's."""
    return 3 * min(heads * length * length // MAX_QUERY_BLOCKS, MOST_BLOCK_SCORES)


def _in_parts(
    q: Float[Array, "batch heads length head"],
    k: Float[Array, "batch kv_heads keys head"],
    v: Float[Array, "batch kv_heads keys head"],
    visible: Bool[Array, "#batch length keys"],
) -> Float[Array, "batch heads length head"]:
    """A long row's scores would otherwise take more memory than its model and its cache."""
    _, heads, length, _ = q.shape
    parts = min(length, -(-heads * length * k.shape[2] // MOST_BLOCK_SCORES))
    if parts == 1:
        return attend(q, k, v, visible).mean(q)
    size = -(-length // parts)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_part(mixed: Array, start: Int[Array, ""]) -> tuple[Array, None]:
        own = jax.lax.dynamic_slice_in_dim(q, start, size, 2)
        mix = attend(own, k, v, jax.lax.dynamic_slice_in_dim(visible, start, size, 1))
        return jax.lax.dynamic_update_slice_in_dim(mixed, mix.mean(own), start, 2), None

    # The last part may overlap the one before.
    starts = jnp.minimum(jnp.arange(0, length, size), length - size)
    return jax.lax.scan(add_part, jnp.zeros_like(q), starts)[0]
