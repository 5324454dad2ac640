"""Self-attention with grouped queries, rotary positions and a cache."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.layers.attention_keys import AttentionKeys
from loopjax.layers.cache import LayerCache, RingCache, TrainingKV
from loopjax.layers.cached_attention import cached_attention
from loopjax.layers.context import Context
from loopjax.layers.kernels import (
    attention_weights,
    masked_attention,
    parallel_attention,
)
from loopjax.layers.linear import Hidden, Linear, side_by_side
from loopjax.layers.norms import Norm
from loopjax.layers.remat import kept
from loopjax.layers.rotary import rotate
from loopjax.layers.value_tables import ValueTable

Heads = Float[Array, "batch length _heads head"]


class Attention(nnx.Module):
    """Call it as `mixed, cache = attention(x, context, cache)`, with what a block is given.

    A subclass may override `project` or `gated`, and keep the cache and the kernels.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
    """

    # Which layers have one is the model's choice.
    value_table: ValueTable | None = None

    def __init__(self, config: AttentionKeys, rngs: nnx.Rngs) -> None:
        width, head = config.width, config.head_width
        bias = config.bias or config.attention_bias != "none"
        out_bias = config.bias or config.attention_bias == "all"
        inner, kv_inner = config.heads * head, config.key_heads * head
        to_heads = functools.partial(Linear, config, width, axes=("embed", "heads"))
        self.query = to_heads(inner, rngs, bias=bias or config.qk_bias)
        self.key = to_heads(kv_inner, rngs, bias=bias or config.qk_bias)
        self.value = to_heads(kv_inner, rngs, bias=bias)
        scale, axes = config.residual_scale, ("heads", "embed")
        self.out = Linear(config, inner, width, rngs, bias=out_bias, scale=scale, axes=axes)
        self.gate = to_heads(inner, rngs, bias=bias) if config.attention_gate else None
        eps = config.norm_eps if config.qk_norm_eps is None else config.qk_norm_eps
        self.query_norm, self.key_norm = (
            Norm(head, eps, gain=config.qk_norm_gains) if config.qk_norm else None for _ in "qk"
        )
        self.config = config

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        context.scope.has_attended = True
        q, k, v = self.project(x, context)
        for name, value in (("queries", q), ("keys", k), ("values", v)):
            context.capture(name, value)
        q = q * self.config.head_width**-0.5
        mixed, cache = self._attend(q.astype(v.dtype), k.astype(v.dtype), v, context, cache)
        return kept(self.out(self.gated(mixed.reshape(*x.shape[:2], -1), x))), cache

    def project(self, x: Hidden, context: Context) -> tuple[Heads, Heads, Heads]:
        """The queries, keys and values, each as [batch, length, heads, head size].

        Args:
            x: The layer's input, as [batch, length, width].
            context: What its block was given.
        """
        config = self.config
        q, k, v = (y.reshape(*x.shape[:2], -1, config.head_width) for y in self._products(x))
        if self.value_table is not None:
            v += self.value_table(x, context.tokens).astype(v.dtype)  # type: ignore[arg-type]
        if config.qk_norm_order == "before_rotary":
            q, k = self._normed(q, k)
        if context.rotary is not None:
            q, k = (rotate(part, context.rotary, config.rotary_pairs) for part in (q, k))
        if config.qk_norm_order == "after_rotary":
            q, k = self._normed(q, k)
        return q, k, v

    def gated(
        self, mixed: Float[Array, "batch length inner"], x: Hidden
    ) -> Float[Array, "batch length inner"]:
        """What the last matrix reads.

        Args:
            mixed: The results of all heads, side by side.
            x: The layer's input.
        """
        return mixed if self.gate is None else mixed * jax.nn.sigmoid(kept(self.gate(x)))

    def _products(self, x: Hidden) -> list[Array]:
        linears = self.query, self.key, self.value
        # A fused kernel takes three arrays, into which one product would have to be copied.
        joined = side_by_side(linears, x, pays_on="cpu")
        if joined is None:
            return [linear(x) for linear in linears]
        queries, keys = (linear.kernel.shape[1] for linear in linears[:2])
        return jnp.split(joined, [queries, queries + keys], axis=-1)

    def _attend(
        self, q: Heads, k: Heads, v: Heads, context: Context, cache: LayerCache | None
    ) -> tuple[Heads, LayerCache | None]:
        if isinstance(cache, TrainingKV):
            assert context.writes is not None
            k, v = cache = cache.write(context.columns, k, v, context.writes)
        elif cache is not None:
            places = context.places
            if isinstance(cache, RingCache):
                places = cache.places(places, context.live)
            cache = cache.write(context.slot, places, k, v, context.writes, context.rows)
            if isinstance(cache, RingCache) and not context.continues:
                # Nothing here reads it, so the compiler could put off the write, and hold every
                # layer's keys of the whole prompt until then.
                q, cache = jax.lax.optimization_barrier((q, cache))

        if context.scope.wants("attention_map"):  # The kernels never hold it whole.
            visible = context.with_columns().visible(k.shape[1])
            context.capture("attention_map", attention_weights(q, k, visible))

        if isinstance(cache, LayerCache) and context.continues:
            if isinstance(cache, RingCache):
                assert context.window and context.mask is None
                visible = cache.visible(context.places, context.window)
            else:
                visible = context.visible(cache.keys.shape[3])
            slot = cache.slot_of(context.slot)
            return cached_attention(q, cache, slot, visible, context.rows), cache
        if isinstance(cache, TrainingKV) and context.columns is not None:
            return masked_attention(q, k, v, context.visible(k.shape[1])), cache
        mask, window = context.mask, context.window
        if window and context.window_starts:  # The kernels count columns, and here not all count.
            mask, window = context.with_columns().visible(k.shape[1]), None
        seen = context.segments, mask, self.config.attention, context.reach, window
        return parallel_attention(q, k, v, *seen), cache

    def _normed(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        if self.query_norm is None or self.key_norm is None:
            return q, k
        return self.query_norm(q), self.key_norm(k)
