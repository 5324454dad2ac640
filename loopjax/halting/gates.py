"""From a gate's stopping chances to weights over iterations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


class Share(NamedTuple):
    weight: Float[Array, "*positions"]
    remaining: Float[Array, "*positions"]


def take_share(
    remaining: Float[Array, "*positions"], logit: Float[Array, "*positions"], last: Bool[Array, ""]
) -> Share:
    """One iteration's weight, and what is left for later ones. The last takes all that is left."""
    weight = remaining * jnp.where(last, 1.0, jax.nn.sigmoid(logit))
    return Share(weight, remaining - weight)


def exit_distribution(
    gate_logits: Float[Array, "*positions iterations"],
) -> Float[Array, "*positions iterations"]:
    """The chance of stopping at each iteration of a recorded trajectory. It sums to 1."""

    def fold(remaining: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        share = take_share(remaining, *inputs)
        return share.remaining, share.weight

    logits = jnp.moveaxis(gate_logits, -1, 0)
    last = jnp.arange(len(logits)) == len(logits) - 1
    return jnp.moveaxis(jax.lax.scan(fold, jnp.ones_like(logits[0]), (logits, last))[1], 0, -1)


def exit_loops(
    distribution: Float[Array, "*positions iterations"], threshold: Float[ArrayLike, ""]
) -> Int[Array, "*positions"]:
    """The least depth, from 1, whose cumulative probability reaches `threshold`."""
    return 1 + (distribution.cumsum(-1)[..., :-1] < threshold).sum(-1)
