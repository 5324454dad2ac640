"""Value tables: a layer adds a vector for each token's id to its values, through a gate."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.layers.attention_keys import AttentionKeys
from loopjax.layers.linear import Hidden, Linear, normal

# The gate reads only this many of the first channels.
GATE_CHANNELS = 32


class ValueTable(nnx.Module):
    def __init__(self, config: AttentionKeys, tokens: int, std: float, rngs: nnx.Rngs) -> None:
        shape = tokens, config.key_heads * config.head_width
        self.embedding = normal(rngs, shape, std, ("vocab", "embed"), "vectors")
        self.gate = Linear(config, min(GATE_CHANNELS, config.width), config.key_heads, rngs)

    def __call__(
        self, x: Hidden, tokens: Int[Array, "batch length"]
    ) -> Float[Array, "batch length kv_heads head"]:
        gate = 2 * jax.nn.sigmoid(self.gate(x[..., :GATE_CHANNELS]))
        return gate[..., None] * self.embedding[tokens].reshape(*gate.shape, -1)
