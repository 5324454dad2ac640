"""Self-attention with grouped queries, rotary positions and a cache."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.layers.cache import HeldKeys, LayerCache
from loopjax.layers.context import Context, Rotary
from loopjax.layers.kernels import cached_attention, masked_attention, parallel_attention
from loopjax.layers.linear import Linear, residual_scale
from loopjax.layers.norms import Norm
from loopjax.layers.remat import kept
from loopjax.layers.value_tables import ValueTable
from loopjax.model.config import ModelConfig

Heads = Float[Array, "batch length _heads head"]


def rotary_table(config: ModelConfig, positions: Int[Array, "batch length"]) -> Rotary:
    rates = config.rotary_base ** -(jnp.arange(0, config.head_width, 2) / config.head_width)
    if config.rotary_scaling:
        # Llama 3 slows the pairs that turn few times in the original context, and blends between.
        factor, low, high, context = config.rotary_scaling
        turns = rates * context / (2 * jnp.pi)
        unscaled = jnp.clip((turns - low) / (high - low), 0, 1)
        rates *= unscaled + (1 - unscaled) / factor
    angles = positions[..., None, None] * rates
    return jnp.cos(angles), jnp.sin(angles)


def rotate(
    x: Float[Array, "batch length heads head"],
    table: Rotary,
    pairs: str,
) -> Float[Array, "batch length heads head"]:
    cos, sin = table
    a, b = jnp.split(x, 2, axis=-1) if pairs == "halves" else (x[..., ::2], x[..., 1::2])
    turned = [a * cos - b * sin, b * cos + a * sin]
    return jnp.stack(turned, axis=-2 if pairs == "halves" else -1).reshape(x.shape)


class Attention(nnx.Module):
    """Call it as `mixed, cache = attention(x, context, cache)`, with what a block is given.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
    """

    # Which layers have one is the model's choice.
    value_table: ValueTable | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width, head = config.width, config.head_width
        bias = config.bias or config.attention_bias != "none"
        out_bias = config.bias or config.attention_bias == "all"
        inner, kv_inner = config.heads * head, config.key_heads * head
        to_heads = functools.partial(Linear, config, width, axes=("embed", "heads"))
        self.query = to_heads(inner, rngs, bias=bias or config.qk_bias)
        self.key = to_heads(kv_inner, rngs, bias=bias or config.qk_bias)
        self.value = to_heads(kv_inner, rngs, bias=bias)
        scale, axes = residual_scale(config), ("heads", "embed")
        self.out = Linear(config, inner, width, rngs, bias=out_bias, scale=scale, axes=axes)
        self.gate = to_heads(inner, rngs, bias=bias) if config.attention_gate else None
        eps = config.norm_eps if config.qk_norm_eps is None else config.qk_norm_eps
        self.query_norm, self.key_norm = (
            Norm(head, eps, gain=config.qk_norm_gains) if config.qk_norm else None for _ in "qk"
        )
        self.config = config

    def __call__(
        self, x: Float[Array, "batch length width"], context: Context, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch length width"], LayerCache | None]:
        config, (batch, length, _) = self.config, x.shape
        q, k, v = (
            project(x).reshape(batch, length, -1, config.head_width)
            for project in (self.query, self.key, self.value)
        )
        if self.value_table is not None:
            v += self.value_table(x, context.tokens).astype(v.dtype)  # type: ignore[arg-type]
        if config.qk_norm_order == "before_rotary":
            q, k = self._normed(q, k)
        if context.rotary is not None:
            q, k = (rotate(part, context.rotary, config.rotary_pairs) for part in (q, k))
        if config.qk_norm_order == "after_rotary":
            q, k = self._normed(q, k)
        q, k = (q * config.head_width**-0.5).astype(v.dtype), k.astype(v.dtype)

        if isinstance(cache, HeldKeys):
            assert context.writes is not None
            k, v = cache = cache.write(context.columns, k, v, context.writes)
        elif cache is not None:
            cache = cache.write(context.slot, context.places, k, v, context.writes)
        if isinstance(cache, LayerCache) and context.continues:
            visible = context.visible(cache.keys.shape[3])
            mixed = cached_attention(q, cache, cache.slot_of(context.slot), visible)
        elif isinstance(cache, HeldKeys) and context.columns is not None:
            mixed = masked_attention(q, k, v, context.visible(k.shape[1]))
        else:
            seen = context.segments, context.mask
            mixed = parallel_attention(q, k, v, *seen, config.attention, context.reach)
        mixed = mixed.reshape(batch, length, -1)
        if self.gate is not None:
            mixed *= jax.nn.sigmoid(kept(self.gate(x)))
        return kept(self.out(mixed)), cache

    def _normed(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        if self.query_norm is None or self.key_norm is None:
            return q, k
        return self.query_norm(q), self.key_norm(k)
