"""Which tokens of a packed batch belong to which example, and which are padding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from loopjax.model.spec import Batch

Marked = Bool[Array, "batch length"]
Counts = Int[Array, "batch length"]


def not_padding(batch: Batch) -> Marked:
    """What follows an example's last answer is padding, and so is a segment that has none."""
    answered = (batch["weights"] > 0) | batch.get("has_answer", False)
    columns = jnp.arange(answered.shape[1])

    def of_row(before: Array, answered: Array) -> Array:
        last = jnp.full_like(before, -1).at[before].max(jnp.where(answered, columns, -1))
        return columns <= last[before]

    return jax.vmap(of_row)(tokens_before(batch.get("segments"), answered.shape), answered)


def tokens_before(numbers: Counts | None, shape: tuple[int, ...]) -> Counts:
    """For each token, how many of its row have a lower number. That tells examples apart too."""
    if numbers is None:
        return jnp.zeros(shape, jnp.int32)
    numbers = jnp.broadcast_to(numbers, shape)
    return jax.vmap(jnp.searchsorted)(jnp.sort(numbers), numbers)
