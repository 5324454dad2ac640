"""Value tables: a layer adds a vector for each token's id to its values, through a gate."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.errors import require
from loopjax.layers.linear import Hidden, Linear, normal
from loopjax.model.config import ModelConfig

# The gate reads only this many of the first channels.
GATE_CHANNELS = 32


class ValueTable(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        shape = config.vocab_size, config.key_heads * config.head_width
        self.embedding = normal(rngs, shape, config.embedding_std, ("vocab", "embed"), "vectors")
        self.gate = Linear(config, min(GATE_CHANNELS, config.width), config.key_heads, rngs)

    def __call__(
        self, x: Hidden, tokens: Int[Array, "batch length"]
    ) -> Float[Array, "batch length kv_heads head"]:
        gate = 2 * jax.nn.sigmoid(self.gate(x[..., :GATE_CHANNELS]))
        return gate[..., None] * self.embedding[...][tokens].reshape(*gate.shape, -1)


def add_value_tables(blocks: Sequence[Any], config: ModelConfig, rngs: nnx.Rngs) -> None:
    """`blocks` are the model's distinct ones, in order."""
    for layer in config.layers_with_value_tables:
        require(
            hasattr(getattr(blocks[layer], "attention", None), "value_table"),
            "model.value_tables needs blocks that hold a loopjax.Attention as `attention`.",
        )
        blocks[layer].attention.value_table = nnx.data(ValueTable(config, rngs))
