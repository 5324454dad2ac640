"""The transformer block, and a stack of blocks."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from loopjax.backend import shard_rows
from loopjax.errors import require
from loopjax.layers.attention import Attention
from loopjax.layers.cache import LayerCache, StackCache
from loopjax.layers.context import Context
from loopjax.layers.feed_forward import FeedForward
from loopjax.layers.linear import Hidden
from loopjax.layers.lora import add_adapters, with_own_adapters
from loopjax.layers.remat import BLOCK_INPUT, REMAT_ONCE
from loopjax.layers.residual import Modulation, Residual, layer_norms
from loopjax.model.config import ModelConfig


class Block(nnx.Module):
    """Attention, then feed-forward. A user's own block has the same two signatures.

    In a loop it may return a third value, a dict of what `Iteration.report` takes.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.attention_post_norm = layer_norms(config, config.width)
        self.attention = Attention(config, rngs)
        self.ffn_norm, self.ffn_post_norm = layer_norms(config, config.width)
        self.ffn = FeedForward(config, rngs)
        self.modulation = None if config.modulation == "none" else Modulation(config, rngs)
        self.norms_sum = config.norms_sum

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        first, second = self._residuals(context)
        attended, cache = self.attention(first.read(x), context, cache)
        x = first.add(x, attended)
        x = second.add(x, self.ffn(second.read(x)))
        return x, cache

    def _residuals(self, context: Context) -> list[Residual]:
        norms = (self.attention_norm, self.attention_post_norm), (self.ffn_norm, self.ffn_post_norm)
        scale = 1.0 if context.step_scale is None else context.step_scale
        signals: Any = (1.0, 1.0), (0.0, 0.0)
        if self.modulation is not None and context.condition is not None:
            signals = self.modulation.signals(context)
        return [
            Residual(norm, after, self.norms_sum, scale * gate, gain)
            for (norm, after), gate, gain in zip(norms, *signals, strict=True)
        ]


def make_blocks(config: ModelConfig, count: int, rngs: nnx.Rngs, *, looped: bool) -> nnx.List:
    if not looped:
        config = dataclasses.replace(config, modulation="none")
    blocks = [(config.block_type or Block)(config, rngs) for _ in range(count)]
    for block in blocks if config.lora_rank and (looped or config.lora_blocks == "all") else ():
        add_adapters(block, config, rngs, looped)
    return nnx.List(blocks)


def apply_block(
    block: Callable, x: Hidden, context: Context, cache: Any, remat: Callable | None
) -> tuple[Hidden, Any, dict[str, Array]]:
    """The new stream, the layer's cache, and the block's side values."""

    def apply(block: Callable, x: Hidden, cache: Any) -> tuple:
        return with_own_adapters(block)(x, context, cache)

    x = checkpoint_name(shard_rows(x), BLOCK_INPUT)
    x, cache, *side = (remat(apply) if remat else apply)(block, x, cache)
    return x, cache, dict(*side)


def run_blocks(
    blocks: Iterable[Block], x: Hidden, context: Context, cache: StackCache, remat: str
) -> tuple[Hidden, StackCache]:
    """The prelude or the coda."""
    written = []
    for index, block in enumerate(blocks):
        x, layer, side = apply_block(block, x, context, cache and cache[index], REMAT_ONCE[remat])
        require(
            not side,
            f"A block outside the loop returned {', '.join(side)}, but only a loop keeps side "
            "values. Return none where context.iteration is None.",
        )
        written.append(layer)
    return x, None if cache is None else tuple(written)
