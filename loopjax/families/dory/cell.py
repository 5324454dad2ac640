"""Dory (arXiv 2611.03998): blocks that move the stream over the unit sphere, as nGPT's do.

A learned scale is held as a weight that starts at `scale_init` and is divided by it. So under Adam
it learns faster than the matrices.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from loopjax.backend import as_matrix
from loopjax.errors import require
from loopjax.layers.attention import Attention, Heads
from loopjax.layers.cache import LayerCache
from loopjax.layers.context import Context
from loopjax.layers.feed_forward import FeedForward
from loopjax.layers.linear import Hidden
from loopjax.layers.norms import stream_norm, unit_length
from loopjax.layers.remat import kept
from loopjax.layers.scope import Scales
from loopjax.model.config import ModelConfig
from loopjax.model.mechanism import Holder, Injection


class DoryAttention(Attention):
    """Queries, keys and the result have a length of 1. Learned scales sharpen scores and gate."""

    config: ModelConfig

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.query_scale, self.gate_scale = (
            _scale(config, config.heads * config.head_width) for _ in range(2)
        )

    def project(self, x: Hidden, context: Context) -> tuple[Heads, Heads, Heads]:
        config, (q, k, v) = self.config, super().project(x, context)
        # A rotation keeps lengths, so it may come before these norms.
        q, k = (unit_length(part, config.norm_eps) for part in (q, k))
        scale = self.query_scale[...].reshape(config.heads, -1) / config.options.scale_init
        return q * (config.head_width * jnp.square(scale)), k, v

    def gated(
        self, mixed: Float[Array, "batch length inner"], x: Hidden
    ) -> Float[Array, "batch length inner"]:
        assert self.gate is not None
        config = self.config
        scale = config.width**0.5 * jnp.square(self.gate_scale[...] / config.options.scale_init)
        return unit_length(mixed * jax.nn.sigmoid(kept(self.gate(x)) * scale), config.norm_eps)


class DoryFeedForward(FeedForward):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.gate_scale, self.up_scale = (nnx.Param(jnp.ones(config.hidden_width)) for _ in "gu")
        self.eps = config.norm_eps

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        assert self.gate is not None
        rows, size = as_matrix(x), x.shape[-1] ** 0.5
        gate = kept(self.gate(rows)) * (size * self.gate_scale[...])
        up = kept(self.up(rows)) * (size * self.up_scale[...])
        return kept(self.down(unit_length(jax.nn.silu(gate) * up, self.eps))).reshape(x.shape)


class DoryBlock(nnx.Module):
    """Each layer moves the normed stream a part of the way to its own normed result.

    That part is learned for each channel, and starts at `rate_init`.
    """

    default_options: ClassVar = {"scale_init": 0.0177, "rate_init": 0.05}
    unread_keys = ("norm_placement", "qk_norm", "residual_init", "experts")
    has_usual_matmuls = sizes_updates = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(
            config.ffn == "swiglu" and config.attention_gate,
            "model.block='dory' needs model.ffn='swiglu' and model.attention_gate=True.",
        )
        for name in DoryBlock.default_options:
            value = config.options[name]
            require(value and value > 0, f"model.options.{name} must be above 0, not {value!r}.")
        self.attention, self.ffn = DoryAttention(config, rngs), DoryFeedForward(config, rngs)
        self.attention_norm, self.attention_post_norm = stream_norm(config), stream_norm(config)
        self.ffn_norm, self.ffn_post_norm = stream_norm(config), stream_norm(config)
        self.attention_rate, self.ffn_rate = (_scale(config, config.width) for _ in range(2))
        self.rate_unit = config.options.rate_init / config.options.scale_init

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        (attention_scales, ffn_scales), dtype = context.scales, x.dtype

        x = self.attention_norm(x, replaces_stream=True)
        goal, cache = self.attention(attention_scales.input * x, context, cache)
        context.capture("attention_output", goal)
        x = self._moved(x, self.attention_post_norm(goal), self.attention_rate, attention_scales)

        x = self.ffn_norm(x, replaces_stream=True)
        goal = self.ffn(ffn_scales.input * x)
        context.capture("ffn_output", goal)
        x = self._moved(x, self.ffn_post_norm(goal), self.ffn_rate, ffn_scales)
        return x.astype(dtype), cache

    def _moved(self, x: Hidden, goal: Hidden, rate: nnx.Param, scales: Scales) -> Hidden:
        return x + scales.update * jnp.abs(self.rate_unit * rate[...]) * (goal - x)


def _scale(config: ModelConfig, size: int) -> nnx.Param:
    return nnx.Param(jnp.full(size, config.options.scale_init, jnp.float32))


class UnitSum(Injection):
    def start(self, cell: Holder, source: Hidden, keys: PRNGKeyArray | None) -> Hidden:
        is_drawn = keys is not None and cell.config.state_std
        return super().start(cell, source, keys) if is_drawn else source

    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        eps = cell.config.norm_eps
        return unit_length(state, eps) + unit_length(source, eps)


BLOCKS = {"dory": DoryBlock}
INJECTIONS = {"unit_sum": UnitSum()}
