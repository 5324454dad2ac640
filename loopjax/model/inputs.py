"""What the transformer asks of a batch. Traced values go unchecked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopjax.errors import require
from loopjax.model.config import ModelConfig
from loopjax.model.spec import Batch


def are_embeddings(inputs: Any) -> bool:
    return jnp.issubdtype(inputs.dtype, jnp.floating)


def check_batch(config: ModelConfig, batch: Batch, loops: int | None) -> None:
    tokens = batch["inputs"]
    are_ids = tokens.ndim in (2, 3) and jnp.issubdtype(tokens.dtype, jnp.integer)
    are_vectors = are_embeddings(tokens) and tokens.shape[2:] == (config.width,)
    require(
        tokens.size and (are_ids or are_vectors),
        f"Tokens must be integers of shape [batch, length], or embeddings of shape [batch, "
        f"length, {config.width}], not {tokens.dtype}{tokens.shape}.",
    )
    require(
        config.positions != "learned" or tokens.shape[1] <= config.context,
        f"{tokens.shape[1]} tokens exceed the model's {config.context} learned positions.",
    )
    require(
        not config.depth_limit or (loops or 0) <= config.loops,
        f"This model cannot run {loops} loops, because it has {config.depth_limit} for only "
        f"{config.loops} loops, the number that it was trained with. Each loop needs its own "
        f"{config.depth_limit}, so ask for {config.loops} or fewer loops.",
    )
    require(
        not config.value_tables or (tokens.ndim == 2 and not config.registers),
        "model.value_tables looks up a vector by the token id at each position, so it cannot be "
        "used with embeddings as input or with model.registers. Pass token ids and leave out "
        "model.registers, or leave out model.value_tables.",
    )
    _check_whole_rows(config, batch)
    if are_ids and not isinstance(tokens, jax.core.Tracer):
        values = np.asarray(tokens)
        require(
            values.min() >= 0 and values.max() < config.vocab_size,
            f"Token ids run from {values.min()} to {values.max()}, "
            f"but the vocabulary has ids 0 to {config.vocab_size - 1}.",
        )


def _check_whole_rows(config: ModelConfig, batch: Batch) -> None:
    """What registers, and blocks with weights for each position, ask of a batch."""
    rows, length = batch["inputs"].shape[:2]
    require(
        not config.has_fixed_length or length == config.context,
        f"This model takes rows of exactly {config.context} positions, and these rows have "
        f"{length}.",
    )
    require(
        not (config.registers or config.has_fixed_length)
        or not {"segments", "positions"} & batch.keys(),
        "This model has registers or a fixed row length, so several examples cannot be packed "
        "into one row. Put one example in each row, and leave out `segments` and `positions`.",
    )
    ids = batch.get("identifiers")
    if not config.identifiers or isinstance(ids, jax.core.Tracer):
        return
    require(
        ids is not None or config.identifiers == 1,
        f"This model has {config.identifiers:,} identifiers, and needs to know which one "
        "each row has. Pass identifiers= with one number for each row.",
    )
    ids = np.zeros(rows, int) if ids is None else np.asarray(ids)
    require(
        ids.shape == (rows,)
        and np.issubdtype(ids.dtype, np.integer)
        and 0 <= ids.min() <= ids.max() < config.identifiers,
        f"identifiers must be one whole number for each of the {rows} rows, from 0 to "
        f"{config.identifiers - 1:,}.",
    )
