"""From a gate's stopping chances to weights over iterations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree


class GateFold(NamedTuple):
    """A gate, followed along a run."""

    # The chance of not having stopped.
    remaining: Float[Array, "*positions"]
    # If it is kept: the states so far, each weighted by the chance of stopping there.
    mixture: PyTree = None

    @classmethod
    def start(cls, positions: tuple[int, ...], state: PyTree = None) -> "GateFold":
        return cls(jnp.ones(positions), jax.tree.map(jnp.zeros_like, state))

    def chance(
        self, logit: Float[Array, "*positions"], last: Bool[ArrayLike, ""]
    ) -> Float[Array, "*positions"]:
        """Of stopping at this iteration. The last takes all that is left."""
        return self.remaining * jnp.where(last, 1.0, jax.nn.sigmoid(logit))

    def take(self, chance: Float[Array, "*positions"], state: PyTree = None) -> "GateFold":
        def add(total: Array, x: Array) -> Array:
            return total + chance.reshape(chance.shape + (1,) * (x.ndim - chance.ndim)) * x

        mixture = None if self.mixture is None else jax.tree.map(add, self.mixture, state)
        return GateFold(self.remaining - chance, mixture)


def exit_distribution(
    gate_logits: Float[Array, "*positions iterations"], loops: Int[ArrayLike, ""] | None = None
) -> Float[Array, "*positions iterations"]:
    """The chance of stopping at each iteration of a recorded trajectory. It sums to 1.

    Args:
        gate_logits: A call's `gate_logits`, or any array with iterations along its last axis.
        loops: How many of those iterations ran, if not all.
    """

    def step(fold: GateFold, inputs: tuple[Array, Array]) -> tuple[GateFold, Array]:
        chance = fold.chance(*inputs)
        return fold.take(chance), chance

    logits = jnp.moveaxis(gate_logits, -1, 0)
    last = jnp.arange(1, len(logits) + 1) >= (len(logits) if loops is None else loops)
    chances = jax.lax.scan(step, GateFold(jnp.ones_like(logits[0])), (logits, last))[1]
    return jnp.moveaxis(chances, 0, -1)


def exit_loops(
    distribution: Float[Array, "*positions iterations"], threshold: Float[ArrayLike, ""]
) -> Int[Array, "*positions"]:
    """The least depth, from 1, whose cumulative probability reaches `threshold`.

    Args:
        distribution: What `exit_distribution` gives.
        threshold: A probability.
    """
    return 1 + (distribution.cumsum(-1)[..., :-1] < threshold).sum(-1)
