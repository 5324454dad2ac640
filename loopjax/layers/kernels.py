"""Attention in each backend's fastest form. All take queries that are already scaled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from loopjax import backend
from loopjax.layers.context import Reach, WholeRow, last_columns
from loopjax.layers.fused_attention import Keys, Queries, Segments, fastest_kernel, fused_attention
from loopjax.layers.matmul import float32_einsum
from loopjax.layers.remat import kept

QUERY_BLOCK = 64
MAX_QUERY_BLOCKS = 8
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
) -> Queries:
    """Each query sees the keys up to its own, or else up to its `reach`."""
    if kernel == "auto":
        kernel = fastest_kernel(q)
    last = None
    if reach is not None and not isinstance(reach, WholeRow):
        last = reach
    if kernel == "xla" or mask is not None:
        return _blocked(q, k, v, segments, mask, last_columns(reach))
    return fused_attention(kernel, q, k, v, segments, last, causal=reach is None)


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
    q: Queries, k: Keys, v: Keys, segments: Segments, mask: Array | None, reach: Array | None
) -> Queries:
    """A causal block of queries reads only the keys up to its end, and skips most masked scores."""
    length, columns = q.shape[1], jnp.arange(q.shape[1])
    visible = columns <= (columns[None] if reach is None else reach)[..., None]
    if segments is not None:
        visible &= segments[:, :, None] == segments[:, None]
    if mask is not None:
        visible &= mask
    q, k, v = (kept(x.swapaxes(1, 2)) for x in (q, k, v))
    size = -(-length // min(max(1, length // QUERY_BLOCK), MAX_QUERY_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        rows, end = slice(start, start + size), start + size if reach is None else length
        mix = attend(q[:, :, rows], k[:, :, :end], v[:, :, :end], visible[:, rows, :end])
        blocks.append(mix.mean(q[:, :, rows]))
    return jnp.concatenate(blocks, axis=2).swapaxes(1, 2)
