"""The transformer block, and one pass through any block."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from loopjax.backend import shard_rows
from loopjax.errors import UserError, require
from loopjax.layers.attention import Attention
from loopjax.layers.attention_keys import AttentionKeys
from loopjax.layers.cache import LayerCache
from loopjax.layers.context import Context
from loopjax.layers.expert_keys import ExpertKeys
from loopjax.layers.experts import Experts, feed_forward
from loopjax.layers.feed_forward import FeedForward
from loopjax.layers.linear import Hidden
from loopjax.layers.lora import LoraKeys, with_own_adapters
from loopjax.layers.parameters import parts_by_name
from loopjax.layers.remat import BLOCK_INPUT
from loopjax.layers.residual import Residual, layer_norms
from loopjax.layers.scope import Records, Scales
from loopjax.layers.variables import working_copy


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockKeys(LoraKeys, ExpertKeys, AttentionKeys):
    """The keys of a block's layers."""

    @property
    def own_code(self) -> bool:
        return False

    @property
    def keeps_records(self) -> bool:
        """Whether its blocks or its cell may report values and change buffers."""
        return self.own_code or bool(self.experts)

    @property
    def matrix_sides(self) -> list[int]:
        """For each matrix that a token meets in a shipped block, the side that is not the width."""
        heads = [self.heads] * (2 + self.attention_gate) + [self.key_heads] * 2
        ffn = [self.hidden_width] * (3 if self.ffn == "swiglu" else 2)
        if self.experts:
            shared = [self.shared_experts * side for side in ffn if self.shared_experts]
            ffn = [*ffn * self.experts_per_token, *shared, self.experts]
        return [count * self.head_width for count in heads] + ffn


class NoCache(UserError):
    """A user's attention was asked to decode, and can only run whole rows."""


class Block(nnx.Module):
    """Attention, then feed-forward. A user's own block has the same two signatures.

    To replace one layer, subclass it and set `attention_type` or `ffn_type`. A block may return a
    third value, a dict of what `Context.report` takes.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
    """

    attention_type: ClassVar[Callable] = Attention
    ffn_type: ClassVar[Callable] = FeedForward

    def __init__(self, config: BlockKeys, rngs: nnx.Rngs) -> None:
        for name in ("attention", "ffn"):
            is_class = isinstance(getattr(type(self), name, None), type)
            require(
                not is_class,
                f"{type(self).__name__} sets `{name}` to a class, but a block reads that class "
                f"from `{name}_type`. Name it `{name}_type`.",
            )
        self.attention_norm, self.attention_post_norm = layer_norms(config, config.width)
        self.attention = type(self).attention_type(config, rngs)
        self.ffn_norm, self.ffn_post_norm = layer_norms(config, config.width)
        ffn_type = type(self).ffn_type
        self.ffn = (feed_forward if ffn_type is FeedForward else ffn_type)(config, rngs)
        self.norms_sum = config.norms_sum

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        residual = self._attention_residual(context)
        update, cache = self._attention_update(residual.read(x), context, cache)
        return self._through_ffn(residual.add(x, update), context), cache

    def _attention_residual(self, context: Context) -> Residual:
        norms = self.attention_norm, self.attention_post_norm
        return Residual(*norms, self.norms_sum, context.scales[0])

    def _attention_update(
        self, x: Hidden, context: Context, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        update, written = self.attention(x, context, cache)
        if type(self).attention_type is not Attention and not context.scope.has_attended:
            self._check_own_attention(context, cache)
        context.capture("attention_output", update)
        return update, written

    def _through_ffn(self, x: Hidden, context: Context) -> Hidden:
        residual = Residual(self.ffn_norm, self.ffn_post_norm, self.norms_sum, context.scales[1])
        takes_context = "context" in inspect.signature(self.ffn).parameters
        extras = {"context": context} if takes_context else {}
        update = self.ffn(residual.read(x), **extras)
        require(
            isinstance(update, jax.Array),
            f"{type(self.ffn).__name__} must return one array. To give a loss too, take `context` "
            "and call context.report('loss', value).",
        )
        context.capture("ffn_output", update)
        return residual.add(x, update)

    def _check_own_attention(self, context: Context, cache: LayerCache | None) -> None:
        name = type(self.attention).__name__
        if cache is not None:
            raise NoCache(
                f"{name} keeps nothing in the cache, so a token that runs alone could not see "
                "earlier ones. Subclass loopjax.Attention, or call one."
            )
        is_causal = context.segments is None and context.mask is None and context.reach is None
        require(
            is_causal or context.scope.mask_taken,
            f"{name} ignores this call's segments or model.visibility. Mask its scores with "
            "context.attention_mask().",
        )


def is_shipped(block: Any) -> bool:
    """Whether it has none of a user's code, so that what it does is known."""
    if type(block) is not Block:
        return False
    return type(block.attention) is Attention and type(block.ffn) in (FeedForward, Experts)


def holds_shipped_block(block: Any) -> bool:
    return bool(parts_by_name(block, Block))


def apply_block(
    block: Callable,
    x: Hidden,
    context: Context,
    cache: Any,
    remat: Callable | None,
    scales: tuple[Scales, Scales] | None = None,
) -> tuple[Hidden, Any]:
    """The new stream and the layer's cache. What the block records joins the context's scope.

    A cell may hand its own block further arrays, in a tuple that begins with the stream.
    """
    outer = context.scope.inner()

    def apply(block: Callable, x: Hidden, cache: Any) -> tuple[Hidden, Any, Records]:
        scope = dataclasses.replace(outer, scales=scales)
        block = with_own_adapters(block)
        copied = contextlib.nullcontext(block) if is_shipped(block) else working_copy(block, scope)
        with copied as own:
            result = own(x, dataclasses.replace(context, scope=scope), cache)
        require(
            isinstance(result, tuple | list) and len(result) in (2, 3),
            f"{type(block).__name__} must return (x, cache) or (x, cache, side_values), where "
            "side_values is a dict.",
        )
        require(
            cache is None or result[1] is not cache or not scope.has_attended,
            f"{type(block).__name__} returned the cache that it was given, and so lost this "
            "token's keys. Return the one that its attention returns.",
        )
        x, cache, *side = result
        require(
            scales is None or scope.scales_taken,
            f"{type(block).__name__} ignores `context.scales`, but a key of the config scales its "
            "layers, as model.step_scale and model.modulation do. Read `attention, ffn = "
            "context.scales`, and multiply each layer's normed input by its `input` and its "
            "output by its `update`. Or subclass loopjax.Block.",
        )
        require(
            context.window is None or scope.has_attended or scope.mask_taken,
            f"{type(block).__name__} ignores model.windows. Call a loopjax.Attention, or mask its "
            "scores with context.attention_mask().",
        )
        for name, value in dict(*side).items():
            scope.report(name, value)
        scope.capture("block_output", jax.tree.leaves(x)[0])
        return x, cache, scope.records

    x = checkpoint_name(jax.tree.map(shard_rows, x), BLOCK_INPUT)
    x, cache, records = (remat(apply) if remat else apply)(block, x, cache)
    context.scope.records += records
    return x, cache
