"""Skips a step whose gradient is not finite, or is far above the recent ones.

It decides inside the compiled step and is saved with it, so every host and a resumed run agree.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from loopjax.config.optimizer import SKIP_WINDOW

# A spike counts as this many times the greatest norm before it. So a lasting rise, as when a
# curriculum moves on, is accepted after a few steps.
GROWTH = 4.0


class Guard(NamedTuple):
    # Of the last steps, each at its number modulo the window. A norm of 0 is not known.
    norms: Float[Array, " window"]
    skipped: Bool[Array, " window"]
    total: Int[Array, ""]

    @classmethod
    def first(cls) -> Self:
        return cls(jnp.zeros(SKIP_WINDOW), jnp.zeros(SKIP_WINDOW, bool), jnp.zeros((), jnp.int32))

    def after(
        self,
        step: Int[Array, ""],
        loss: Float[Array, ""],
        norm: Float[Array, ""],
        skip_above: float | None,
    ) -> tuple["Guard", Bool[Array, ""]]:
        """Also whether this step is to be skipped."""
        is_finite, greatest = jnp.isfinite(loss) & jnp.isfinite(norm), self.norms.max()
        # Gradients are uneven at the start, so half a window must be known.
        is_spike = 2 * (self.norms > 0).sum() >= SKIP_WINDOW
        is_spike &= False if skip_above is None else norm > skip_above * greatest
        skips, place = is_spike | ~is_finite, step % SKIP_WINDOW
        noted = jnp.where(is_spike, jnp.minimum(norm, GROWTH * greatest), norm)
        norms = self.norms.at[place].set(jnp.where(is_finite, noted, greatest))
        return Guard(norms, self.skipped.at[place].set(skips), self.total + skips), skips


def unless(skips: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(skips, old, new), new, old)


def optimizer_unless(skips: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    """Its counts go on, or the schedule would fall behind the run's steps."""

    def choose(new: Array, old: Array) -> Array:
        is_count = not jnp.ndim(new) and jnp.issubdtype(new.dtype, jnp.integer)
        return new if is_count else jnp.where(skips, old, new)

    return jax.tree.map(choose, new, old)
