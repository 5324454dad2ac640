"""OLMoE's block, whose queries and keys are normalised over all heads together."""

import jax
from flax import nnx

from loopjax.errors import require
from loopjax.layers.attention import Attention, Heads
from loopjax.layers.block import Block
from loopjax.layers.norms import Norm
from loopjax.model.config import ModelConfig


class JointlyNormed(Attention):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        require(config.qk_norm, "model.block='olmoe' needs model.qk_norm=True.")
        eps = config.norm_eps if config.qk_norm_eps is None else config.qk_norm_eps
        self.query_norm, self.key_norm = (
            Norm(heads * config.head_width, eps, gain=config.qk_norm_gains)
            for heads in (config.heads, config.key_heads)
        )

    def _normed(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        queries, keys = super()._normed(jax.lax.collapse(q, 2), jax.lax.collapse(k, 2))
        return queries.reshape(q.shape), keys.reshape(k.shape)


class OlmoeBlock(Block):
    attention_type, has_usual_matmuls = JointlyNormed, True


BLOCKS = {"olmoe": OlmoeBlock}
