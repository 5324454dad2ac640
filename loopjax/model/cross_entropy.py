"""The cross-entropy, with a derivative that reads the logits as few times as it can."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from loopjax import backend
from loopjax.layers.remat import kept

Logits = Float[Array, "*targets classes"]


def cross_entropy(
    logits: Logits, targets: Int[Array, "*targets"], keep_as: DTypeLike | None = None
) -> Float[Array, "*targets"]:
    """The backward pass reads the exponentials and not the logits, in the type `keep_as`."""
    rows = backend.as_matrix(logits)
    wanted = jnp.broadcast_to(targets, logits.shape[:-1]).reshape(*rows.shape[:-1], 1)
    return _losses(keep_as or rows.dtype, rows, wanted).reshape(logits.shape[:-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _losses(keep_as: DTypeLike, logits: Logits, wanted: Int[Array, "*targets 1"]) -> Array:
    return jax.nn.logsumexp(logits, axis=-1) - _chosen(logits, wanted)


@_losses.defjvp
def _tangent(keep_as: DTypeLike, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (logits, wanted), (tangent, _) = primals, tangents
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - top)
    total = weights.sum(-1, keepdims=True)
    losses = (jnp.log(total) + top)[..., 0] - _chosen(logits, wanted)
    slope = kept(weights.astype(keep_as)) / kept(total) - _is_wanted(logits, wanted)
    return losses, (slope * tangent).sum(-1)


def _chosen(logits: Logits, wanted: Int[Array, "*targets 1"]) -> Float[Array, "*targets"]:
    """Zero for a target that is no class."""
    if backend.splits_tensors():  # A gather would not stay sharded over the vocabulary.
        return jnp.where(_is_wanted(logits, wanted), logits, 0).sum(-1)
    inside = (wanted >= 0) & (wanted < logits.shape[-1])
    return jnp.where(inside, jnp.take_along_axis(logits, wanted, -1, mode="clip"), 0)[..., 0]


def _is_wanted(logits: Logits, wanted: Int[Array, "*targets 1"]) -> Array:
    return jnp.arange(logits.shape[-1]) == wanted
