"""Registers: positions in front of a row, which have a state but no token and no output."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from loopjax.errors import require
from loopjax.layers.linear import Hidden
from loopjax.model.config import ModelConfig
from loopjax.model.spec import Batch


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


def check_whole_rows(config: ModelConfig, batch: Batch) -> None:
    """What registers, and blocks with weights for each position, ask of a batch."""
    rows, length = batch["inputs"].shape[:2]
    require(
        not config.has_fixed_length or length == config.context,
        f"This model mixes exactly {config.context} positions, and these rows have {length}.",
    )
    require(
        not (config.registers or config.has_fixed_length)
        or not {"segments", "positions"} & batch.keys(),
        "A model whose positions halt together takes one example a row, with no segments or "
        "positions.",
    )
    ids = batch.get("identifiers")
    if not config.identifiers or isinstance(ids, jax.core.Tracer):
        return
    require(
        ids is not None or config.identifiers == 1,
        f"This model has {config.identifiers:,} identifiers. Give each row's as identifiers=.",
    )
    ids = np.zeros(rows, int) if ids is None else np.asarray(ids)
    require(
        ids.shape == (rows,)
        and np.issubdtype(ids.dtype, np.integer)
        and 0 <= ids.min() <= ids.max() < config.identifiers,
        f"identifiers must be one whole number for each of the {rows} rows, from 0 to "
        f"{config.identifiers - 1:,}.",
    )
