"""Attention in each backend's fastest form. All take queries that are already scaled."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree

from loopjax import backend
from loopjax.errors import require
from loopjax.layers.cache import LayerCache
from loopjax.layers.context import Reach, WholeRow, last_columns
from loopjax.layers.few_queries import MOST_QUERIES, attend_in_place
from loopjax.layers.matmul import float32_einsum
from loopjax.layers.remat import PRODUCT, kept

Queries = Float[Array, "batch length heads head"]
Keys = Float[Array, "batch length kv_heads head"]
Segments = Int[Array, "batch length"] | None

SPLASH_TILE = 128
# The scope of a splash kernel that is not causal, for those who count its work.
EVERY_TILE = "every_tile"
QUERY_BLOCK = 64
MAX_QUERY_BLOCKS = 8
KEY_BLOCK = 64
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
        return (self.values / self.weight).astype(like.dtype).reshape(like.shape)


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
        kernel = _fastest_kernel(q)
    last = None
    if reach is not None and not isinstance(reach, WholeRow):
        last = reach
    # Splash attention's mask is fixed when it is compiled.
    if kernel == "xla" or mask is not None or (kernel == "splash" and last is not None):
        return _blocked(q, k, v, segments, mask, last_columns(reach))
    fused = functools.partial(_splash if kernel == "splash" else _cudnn, causal=reach is None)
    by_row = (segments,) if last is None else (segments, jnp.broadcast_to(last, q.shape[:2]))
    return kept(_on_each_shard(fused, kept(q), kept(k), kept(v), *by_row))


def masked_attention(
    q: Queries, k: Keys, v: Keys, visible: Bool[Array, "#batch length keys"]
) -> Queries:
    """For some of a row's queries, against all of its keys. It has a gradient."""
    q, k, v = (kept(x.swapaxes(1, 2)) for x in (q, k, v))
    return _attend(q, k, v, visible).mean(q).swapaxes(1, 2)


def attention_weights(
    q: Queries, k: Keys, visible: Bool[Array, "#batch length keys"]
) -> Float[Array, "batch heads length keys"]:
    """What each query gives to each key, for looking at."""
    k = k.repeat(q.shape[2] // k.shape[2], axis=2)
    scores = float32_einsum("bqhd,bkhd->bhqk", q, k)
    return jax.nn.softmax(scores, where=visible[:, None])


def cached_attention(
    q: Queries,
    cache: LayerCache,
    slot: Int[Array, ""] | int,
    visible: Bool[Array, "#batch length capacity"],
) -> Queries:
    """On a CPU it reads a block of keys at a time, and only as far as any query sees.

    There, taking a slot from the cache is always a copy.
    """
    q, (_, _, kv_heads, capacity, _) = q.swapaxes(1, 2), cache.keys.shape
    if backend.platform() == "gpu" and q.shape[1] // kv_heads * q.shape[2] <= MOST_QUERIES:
        return attend_in_place(q, cache, slot, visible).swapaxes(1, 2)
    if backend.platform() != "cpu" or capacity <= KEY_BLOCK:
        k, v = cache.keys[:, slot], cache.values[:, slot]
        return _attend(q, k, v, visible).mean(q).swapaxes(1, 2)
    return _by_key_blocks(q, cache, 0, slot, visible).swapaxes(1, 2)


@jax.custom_batching.custom_vmap
def _by_key_blocks(
    q: Float[Array, "batch heads length head"],
    cache: LayerCache,
    first_row: Int[Array, ""] | int,
    slot: Int[Array, ""] | int,
    visible: Bool[Array, "#batch length capacity"],
) -> Float[Array, "batch heads length head"]:
    _, _, kv_heads, capacity, head = cache.keys.shape
    block = (len(q), 1, kv_heads, KEY_BLOCK, head)

    def add_block(index: Int[Array, ""], before: Mix) -> Mix:
        start = jnp.minimum(index * KEY_BLOCK, capacity - KEY_BLOCK)
        k, v = (
            jax.lax.dynamic_slice(x, (first_row, slot, 0, start, 0), block)[:, 0] for x in cache
        )
        unread = start + jnp.arange(KEY_BLOCK) >= index * KEY_BLOCK
        seen = jax.lax.dynamic_slice_in_dim(visible, start, KEY_BLOCK, axis=2) & unread
        return before.joined(_attend(q, k, v, seen))

    zeros = backend.as_matrix(jnp.zeros(q.shape))
    nothing = Mix(zeros, zeros[..., :1], zeros[..., :1] + HIDDEN)
    last = jnp.where(visible, jnp.arange(capacity), 0).max()
    return jax.lax.fori_loop(0, last // KEY_BLOCK + 1, add_block, nothing).mean(q)


@_by_key_blocks.def_vmap
def _row_by_row(size: int, mapped: list[PyTree], *arguments: PyTree) -> tuple[Array, bool]:
    """Rows that are refilled differ in length, and mapped together each would read the longest."""
    q, cache, first_row, slot, visible = jax.tree.map(
        lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *jnp.shape(x))),
        list(arguments),
        mapped,
    )
    first_row += jnp.arange(size) * cache.keys.shape[1]
    cache = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), cache)
    return jax.lax.map(
        lambda row: _by_key_blocks(row[0], cache, *row[1:]), (q, first_row, slot, visible)
    ), True


def _attend(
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


def _fastest_kernel(q: Queries) -> str:
    _, length, _, head = q.shape
    if backend.platform() == "tpu" and q.dtype == jnp.bfloat16 and length >= SPLASH_TILE:
        return "splash"
    suits_cudnn = q.dtype == jnp.bfloat16 and head % 8 == 0 and head <= 128 and length > 1
    if backend.platform() == "gpu" and suits_cudnn and backend.is_ampere_or_later():
        return "cudnn"
    return "xla"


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
        mix = _attend(q[:, :, rows], k[:, :, :end], v[:, :, :end], visible[:, rows, :end])
        blocks.append(mix.mean(q[:, :, rows]))
    return jnp.concatenate(blocks, axis=2).swapaxes(1, 2)


def _on_each_shard(kernel: Callable, q: Queries, k: Keys, v: Keys, *by_row: Segments) -> Queries:
    """The compiler cannot partition a fused kernel, so each device runs its own rows and heads."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # as under a user's own jit, where only the arrays know their mesh
        mesh = jax.typeof(q).sharding.mesh
    unsplit = set(mesh.axis_names) - set(mesh.manual_axes)
    if mesh.size <= 1 or not unsplit:
        return kernel(q, k, v, *by_row)

    def dividing(size: int, *names: str) -> tuple[str, ...] | None:
        axes = tuple(name for name in names if name in mesh.auto_axes)
        return axes if axes and size % math.prod(mesh.shape[axis] for axis in axes) == 0 else None

    # Along an axis that divides neither, every device repeats the work.
    rows = dividing(len(q), *backend.BATCH_AXES)
    spec = PartitionSpec(rows, None, dividing(k.shape[2], backend.TENSOR_AXIS))
    return jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=(spec, spec, spec, *[PartitionSpec(rows)] * len(by_row)),
        out_specs=spec,
        axis_names=unsplit,
        check_vma=False,
    )(q, k, v, *by_row)


def _splash(q: Queries, k: Keys, v: Keys, segments: Segments, *, causal: bool) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    q, k, v, segments = _padded((q, k, v, segments), SPLASH_TILE)
    padded, (q, k, v) = q.shape[1], (x.swapaxes(1, 2) for x in (q, k, v))
    if not causal and padded > length:  # The padding becomes a segment of its own.
        real = jnp.zeros((len(q), padded), jnp.int32) if segments is None else segments
        segments = jnp.where(jnp.arange(padded) < length, real, real.min() - 1)
    mask = (splash.CausalMask if causal else splash.FullMask)((padded, padded))
    tile = next(size for size in (512, 256, SPLASH_TILE) if padded % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=tile,
            block_kv=tile,
            block_q_dkv=tile,
            block_kv_dkv=tile,
            block_q_dq=tile,
            block_kv_dq=tile,
        ),
        residual_checkpoint_name=PRODUCT,
        interpret=backend.platform() != "tpu",
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    with jax.named_scope("causal" if causal else EVERY_TILE):
        return jax.vmap(kernel)(q, k, v, ids)[:, :, :length].swapaxes(1, 2)


def _cudnn(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    last: Int[Array, "batch length"] | None = None,
    *,
    causal: bool,
) -> Queries:
    require(
        backend.platform() == "gpu" and q.dtype == jnp.bfloat16,
        "model.attention='cudnn' needs an NVIDIA GPU and bfloat16; use 'auto'.",
    )
    length, mask, real_keys = q.shape[1], None, None
    q, k, v, segments, last = _padded((q, k, v, segments, last), 2)
    if segments is not None or last is not None:
        columns = jnp.arange(q.shape[1])
        visible = (columns < length)[None, None]
        if segments is not None:
            visible &= segments[:, :, None] == segments[:, None]
        if last is not None:
            visible &= columns <= last[..., None]
        # The padding itself sees everything, since a softmax needs a key.
        mask = (visible | (columns[:, None] >= length))[:, None]
    elif not causal and q.shape[1] > length:
        real_keys = jnp.full(len(q), length, jnp.int32)
    attend = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="cudnn")
    return attend(q, k, v, mask=mask, is_causal=causal, key_value_seq_lengths=real_keys)[:, :length]


def _padded(arrays: PyTree, multiple: int) -> PyTree:
    """To a length that the kernel takes. Only causality hides the padding by itself."""

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))

    return jax.tree.map(pad, arrays)
