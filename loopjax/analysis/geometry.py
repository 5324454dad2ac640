"""The geometry of hidden states. Each takes [..., vectors, width], and works under `jax.jit`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from loopjax.errors import require

Vectors = Float[ArrayLike, "*sets vectors width"]
PerSet = Float[Array, "*sets"]


def cka(a: Vectors, b: Float[ArrayLike, "*sets vectors other_width"]) -> PerSet:
    """Linear centred kernel alignment: 1 if `b` is `a` rotated, scaled and shifted.

    It is NaN where either set has no variance.

    Args:
        a, b: [..., vectors, width], with rows that correspond. Their widths may differ.
    """
    x, y = _checked(a, 2, "cka"), _checked(b, 2, "cka")
    require(
        x.shape[-2] == y.shape[-2],
        f"cka compares the same rows in two spaces, but was given {x.shape} and {y.shape}.",
    )
    # Subtracting a row first makes equal rows exactly zero, which their rounded mean would not.
    x, y = (v - v[..., :1, :] for v in (x, y))
    x, y = (_scaled(v - v.mean(-2, keepdims=True)) for v in (x, y))
    xy, xx, yy = (jnp.linalg.matrix_norm(_inner(*pair)) for pair in ((x, y), (x, x), (y, y)))
    return (xy / xx) * (xy / yy)


def curvature(path: Vectors) -> PerSet:
    """The mean angle, in radians, between successive steps of a path: 0 if it is straight.

    A step of no length has no direction, and its angles are left out. With none left it is NaN.

    Args:
        path: [..., points, width], with at least three points.
    """
    steps = _directions(jnp.diff(_checked(path, 3, "curvature"), axis=-2))
    before, after = steps[..., :-1, :], steps[..., 1:, :]
    # The arc cosine would lose half its digits on a path that is nearly straight.
    chords = (jnp.linalg.vector_norm(v, axis=-1) for v in (after - before, after + before))
    return jnp.mean(2 * jnp.arctan2(*chords), -1, where=before.any(-1) & after.any(-1))


def anisotropy(vectors: Vectors) -> PerSet:
    """The mean cosine between two of the vectors: 1 if all point one way. Zeros are left out.

    Args:
        vectors: [..., vectors, width], with at least two vectors.
    """
    units = _directions(_checked(vectors, 2, "anisotropy"))
    count = units.any(-1).sum(-1)
    mean = (jnp.square(units.sum(-2)).sum(-1) - count) / (count * (count - 1))
    return jnp.where(count > 1, mean, jnp.nan)


def entropy(vectors: Vectors) -> PerSet:
    """The entropy, in nats, of the shares of the squared singular values. Nothing is centred.

    It is 0 for vectors on one line, ln k if they fill k dimensions evenly, and NaN if all are zero.

    Args:
        vectors: [..., vectors, width].
    """
    x = _scaled(_checked(vectors, 1, "entropy"))
    x = x.mT if x.shape[-2] < x.shape[-1] else x  # the smaller product has the same spectrum
    spectrum = jnp.maximum(jnp.linalg.eigvalsh(_inner(x, x)), 0)
    return jax.scipy.special.entr(spectrum / spectrum.sum(-1, keepdims=True)).sum(-1)


def _checked(vectors: Vectors, least: int, name: str) -> Float[Array, "*sets vectors width"]:
    x = jnp.asarray(vectors)
    require(
        x.ndim >= 2 and x.shape[-2] >= least and x.shape[-1],
        f"{name} takes [..., vectors, width] with at least {least} vector(s), not {x.shape}.",
    )
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _scaled(x: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    """A state that has grown or shrunk for many loops would overflow or vanish when squared."""
    largest = jnp.abs(x).max(axis, keepdims=True)
    return x / jnp.where(largest > 0, largest, 1)


def _directions(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    x = _scaled(x, -1)
    length = jnp.linalg.vector_norm(x, axis=-1, keepdims=True)
    return x / jnp.where(length > 0, length, 1)


def _inner(x: Array, y: Array) -> Float[Array, "*sets width other_width"]:
    return jnp.matmul(x.mT, y, precision=jax.lax.Precision.HIGHEST)
