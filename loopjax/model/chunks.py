"""Logits are far larger than states, so they are made for a chunk of positions at a time."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from loopjax import backend

# Arrays that begin with [batch, positions].
PerPosition = TypeVar("PerPosition")

# On a CPU, a chunk has at most about this many (position, class) pairs of each sequence.
LOGITS_PER_CHUNK = 2**22
# An accelerator has this many, of all its rows together. Each chunk reads the whole head and adds
# to its whole gradient, which takes longer than the matmuls unless it has a thousand tokens or so.
LOGITS_PER_DEVICE = {"gpu": 2**28, "tpu": 2**27}
MOST_UNROLLED = 8


def in_chunks(
    function: Callable[..., PerPosition],
    classes: int,
    *arrays: PyTree,
    count: Int[Array, ""] | None = None,
    remat: Callable[[Callable], Callable] = jax.checkpoint,
    keeps_logits: bool = False,
) -> PerPosition:
    """`function` of a chunk of each array's positions at a time, so whole logits never exist.

    Chunks that lie past the first `count` positions are skipped, and give zeros.
    """
    rows, length = jax.tree.leaves(arrays)[0].shape[:2]
    chunks = on_cpu = _chunks(length, classes, LOGITS_PER_CHUNK)
    if (platform := backend.platform()) != "cpu":
        own_rows = rows // backend.free_row_shards(rows)
        chunks = _chunks(length, classes, LOGITS_PER_DEVICE[platform] // own_rows)
    # A lone chunk that is large still needs `remat`, or a loop would keep each iteration's logits.
    if chunks == on_cpu == 1:
        return function(*arrays)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length]

    def of_chunk(inputs: tuple[Int[Array, ""], tuple]) -> PerPosition:
        start, chunk = inputs
        if count is None:
            return function(*chunk)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *chunk))
        return jax.lax.cond(start < count, function, lambda *_: zeros, *chunk)

    starts = jnp.arange(chunks) * -(-length // chunks)
    # A loop would copy what `remat` keeps of the logits into a stack, and out again.
    unroll = keeps_logits and platform != "cpu" and chunks <= MOST_UNROLLED
    step, inputs = remat(of_chunk), (starts, jax.tree.map(split, arrays))
    _, values = jax.lax.scan(lambda _, x: (None, step(x)), None, inputs, unroll=unroll)
    return jax.tree.map(join, values)


def _chunks(length: int, classes: int, logits_per_row: int) -> int:
    most = 1 << max(0, (logits_per_row // classes).bit_length() - 1)
    return -(-length // most)
