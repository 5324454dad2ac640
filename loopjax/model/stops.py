"""Positions that stop at given iterations, in a loop that still runs all of them.

Unlike `run_until_exit` this saves no work, but it has a gradient and takes any depths.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from loopjax.backend import compute_dtype
from loopjax.model.config import ModelConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stops:
    """Each position keeps the state that it has `after` so many iterations, in every loop.

    If it `exits`, it serves its last keys and values too. Otherwise it is only frozen.
    """

    after: Int[Array, "batch length"]
    exits: bool = dataclasses.field(metadata={"static": True})


class HeldKeys(NamedTuple):
    """Stands in for a layer's cache: each position's keys and values when it last ran."""

    keys: Float[Array, "batch length kv_heads head"]
    values: Float[Array, "batch length kv_heads head"]


def no_keys_yet(config: ModelConfig, batch: int, length: int) -> tuple[HeldKeys, ...]:
    shape = (batch, length, config.key_heads, config.head_width)
    zeros = jnp.zeros(shape, compute_dtype(config.dtype))
    return (HeldKeys(zeros, zeros),) * config.blocks
