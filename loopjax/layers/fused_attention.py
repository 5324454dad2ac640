"""Attention as one kernel: splash on a TPU, and cuDNN on a GPU. Queries are already scaled."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from loopjax import backend
from loopjax.errors import require
from loopjax.layers.remat import PRODUCT, kept

Queries = Float[Array, "batch length heads head"]
Keys = Float[Array, "batch length kv_heads head"]
Segments = Int[Array, "batch length"] | None
# The last column that each token sees, if that is neither its own nor the row's.
Last = Int[Array, "#batch length"] | None

SPLASH_TILE = 128
# The scope of a splash kernel that is not causal, for those who count its work.
EVERY_TILE = "every_tile"


def fastest_kernel(q: Queries) -> str:
    _, length, _, head = q.shape
    if backend.platform() == "tpu" and q.dtype == jnp.bfloat16 and length >= SPLASH_TILE:
        return "splash"
    suits_cudnn = q.dtype == jnp.bfloat16 and head % 8 == 0 and head <= 128 and length > 1
    if backend.platform() == "gpu" and suits_cudnn and backend.is_ampere_or_later():
        return "cudnn"
    return "xla"


def fused_attention(
    kernel: str,
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    last: Last,
    *,
    causal: bool,
    window: int | None = None,
) -> Queries:
    fused = functools.partial(
        _splash if kernel == "splash" else _cudnn, causal=causal, window=window
    )
    by_row = (segments,) if last is None else (segments, jnp.broadcast_to(last, q.shape[:2]))
    # Each kernel keeps its own result, which a mark here would store a second time.
    return _on_each_shard(fused, kept(q), kept(k), kept(v), *by_row)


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


def _splash(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    last: Last = None,
    *,
    causal: bool,
    window: int | None,
) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    q, k, v, segments, last = _padded((q, k, v, segments, last), SPLASH_TILE)
    padded, (q, k, v) = q.shape[1], (x.swapaxes(1, 2) for x in (q, k, v))
    if not causal and padded > length:  # The padding becomes a segment of its own.
        real = jnp.zeros((len(q), padded), jnp.int32) if segments is None else segments
        segments = jnp.where(jnp.arange(padded) < length, real, real.min() - 1)
    mask: Any = (splash.CausalMask if causal else splash.FullMask)((padded, padded))
    if window:
        mask = splash.LocalMask((padded, padded), (window - 1, 0), offset=0)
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

    def attend(q: Array, k: Array, v: Array, ids: Any, last: Array | None) -> Array:
        return (kernel if last is None else _reaching(kernel, last))(q, k, v, ids)

    # A short window shrinks the kernel's grid to the tiles that it touches.
    skips_tiles = causal and not (window and 4 * window <= padded)
    with jax.named_scope("causal" if skips_tiles else EVERY_TILE):
        return jax.vmap(attend)(q, k, v, ids, last)[:, :, :length].swapaxes(1, 2)


def _reaching(kernel: Any, last: Int[Array, " length"]) -> Any:
    """A splash `kernel` that visits every tile, in which each query sees the keys up to its `last`.

    Splash can compute its mask from a number for each query and the key's column. So no mask of
    length² entries is ever held.
    """
    passes = kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info
    told = (each._replace(q_sequence=last.astype(jnp.int32)) for each in passes)
    return type(kernel)(*told, **kernel.kwargs | {"mask_function": operator.ge})


def _cudnn(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    last: Last = None,
    *,
    causal: bool,
    window: int | None,
) -> Queries:
    require(
        backend.platform() == "gpu" and q.dtype == jnp.bfloat16,
        "model.attention='cudnn' needs an NVIDIA GPU and bfloat16; use 'auto'.",
    )
    length, mask, real_keys = q.shape[1], None, None
    q, k, v, segments, last = _padded((q, k, v, segments, last), 2)
    if segments is not None or last is not None:
        # cuDNN's packed layout needs no mask, but JAX keeps it private, and it needs a bound on a
        # row's segments. In jax 0.10.2 it reads the wrong keys when heads share them.
        columns = jnp.arange(q.shape[1])
        visible = (columns < length)[None, None]
        if segments is not None:
            visible &= segments[:, :, None] == segments[:, None]
        if last is not None:
            visible &= columns <= last[..., None]
        if window:
            visible, window = visible & (columns > columns[:, None] - window), None
        # The padding itself sees everything, since a softmax needs a key.
        mask = (visible | (columns[:, None] >= length))[:, None]
    elif not causal and q.shape[1] > length:
        real_keys = jnp.full(len(q), length, jnp.int32)
    attend = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="cudnn")
    if window:
        attend = functools.partial(attend, local_window_size=(window - 1, 0))
    return attend(q, k, v, mask=mask, is_causal=causal, key_value_seq_lengths=real_keys)[:, :length]


def _padded(arrays: PyTree, multiple: int) -> PyTree:
    """To a length that the kernel takes. Only causality hides the padding by itself."""

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))

    return jax.tree.map(pad, arrays)
