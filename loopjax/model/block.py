"""The transformer block, and a stack of blocks."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from loopjax.backend import as_matrix, shard_rows
from loopjax.model.attention import Attention
from loopjax.model.cache import LayerCache, StackCache
from loopjax.model.config import ModelConfig
from loopjax.model.context import Context
from loopjax.model.layers import FeedForward, Linear, Norm, stream_norm
from loopjax.model.remat import BLOCK_INPUT

Hidden = Float[Array, "batch length width"]


class Block(nnx.Module):
    """Attention, then feed-forward. A user's own block has the same two signatures."""

    # The modulation's output at each iteration, in a copy that serves one plan.
    _planned: Float[Array, "loops signals"] | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        modulated, sandwich = config.modulation != "none", config.norm_placement != "pre"
        self.attention_norm = stream_norm(config, gain=not modulated)
        self.attention = Attention(config, rngs)
        self.attention_post_norm = stream_norm(config) if sandwich else None
        self.ffn_norm = stream_norm(config, gain=not modulated)
        self.ffn = FeedForward(config, rngs)
        self.ffn_post_norm = stream_norm(config) if sandwich else None
        scale = float(config.modulation_init == "normal")
        self.modulation = (
            Linear(config, config.width, 4 * config.width, rngs, bias=True, scale=scale)
            if modulated
            else None
        )
        self.norms_sum = config.norm_placement == "sandwich_sum"

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        attention_gate = ffn_gate = 1.0 if context.step_scale is None else context.step_scale
        attention_gain = ffn_gain = jnp.zeros(())
        if self.modulation is not None and context.condition is not None:
            planned = self._planned
            signals = self._signals(context.condition) if planned is None else planned[context.slot]
            gates, (attention_gain, ffn_gain) = signals.reshape(2, 2, -1)
            attention_gate, ffn_gate = gates * ffn_gate

        shape, x = x.shape, as_matrix(x)
        normed = self.attention_norm(x) * (1 + attention_gain)
        update, cache = self.attention(normed.reshape(shape), context, cache)
        x = self._add(x, as_matrix(update), attention_gate, self.attention_post_norm)
        update = self.ffn(self.ffn_norm(x) * (1 + ffn_gain))
        return self._add(x, update, ffn_gate, self.ffn_post_norm).reshape(shape), cache

    def _signals(self, condition: Float[Array, "*loops width"]) -> Float[Array, "*loops signals"]:
        assert self.modulation is not None
        return self.modulation(jax.nn.silu(condition)).astype(jnp.float32)

    def _add(self, x: Hidden, update: Hidden, gate: Array | float, norm: Norm | None) -> Hidden:
        if norm is None:
            return x + gate * update
        return norm(x + gate * update) if self.norms_sum else x + gate * norm(update)


def make_blocks(config: ModelConfig, count: int, rngs: nnx.Rngs, *, looped: bool) -> nnx.List:
    if not looped:
        config = dataclasses.replace(config, modulation="none")
    return nnx.List([(config.block or Block)(config, rngs) for _ in range(count)])


def plan_modulation(block: Block, conditions: Float[Array, "loops width"]) -> None:
    """From now on, `block` looks up each iteration's signals instead of computing them."""
    block._planned = nnx.data(block._signals(conditions))


def run_blocks(
    blocks: Iterable[Block], x: Hidden, context: Context, cache: StackCache, *, remat: bool
) -> tuple[Hidden, StackCache]:
    def apply(
        block: Block, x: Hidden, layer: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        return block(x, context, layer)

    written: list = []
    for index, block in enumerate(blocks):
        x = checkpoint_name(shard_rows(x), BLOCK_INPUT)
        layer = None if cache is None else cache[index]
        x, layer = (jax.checkpoint(apply) if remat else apply)(block, x, layer)
        written.append(layer)
    return x, None if cache is None else tuple(written)
