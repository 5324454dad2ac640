"""Registers: positions in front of a row, which have a state but no token and no output."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from loopjax.layers.linear import Hidden
from loopjax.model.config import ModelConfig


def first_registers(
    config: ModelConfig,
    vectors: Float[Array, "identifiers size"] | None,
    identifiers: Int[ArrayLike, " batch"] | None,
    rows: int,
) -> Hidden:
    """The vector of each row's identifier, by default 0, and then zeros."""
    size = config.registers * config.width
    if vectors is None:
        return jnp.zeros((rows, config.registers, config.width))
    own = vectors[jnp.zeros(rows, int) if identifiers is None else identifiers]
    padded = jnp.pad(own.astype(jnp.float32), ((0, 0), (0, size - own.shape[1])))
    return padded.reshape(rows, config.registers, config.width)


def with_registers(
    config: ModelConfig, after: Int[Array, "batch length"]
) -> Shaped[Array, "batch registers+length"]:
    """From each token's last iteration: the registers run for as long as any token does."""
    if not config.registers:
        return after
    return jnp.concatenate([after.max(1, keepdims=True).repeat(config.registers, 1), after], 1)
