"""What differs from layer to layer: the window and the rotary base."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from loopjax.errors import require
from loopjax.layers.context import Context
from loopjax.layers.rotary import rotary_table
from loopjax.model.config import ModelConfig

Value = TypeVar("Value")
# A block's place among the model's distinct layers, from 0. None for one that a cell made itself.
Layer = int | None


def number_layers(model: Any) -> None:
    """By the config's counts, since a user's cell may have put anything in place of its blocks."""
    config = model.config
    looped = (getattr(group, "blocks", None) for group in model.groups)
    firsts = (config.prelude + group * config.blocks for group in range(config.groups + 1))
    for first, stack in zip((0, *firsts), (model.prelude, *looped, model.coda), strict=True):
        for number, block in enumerate(stack if isinstance(stack, nnx.List) else (), first):
            if isinstance(block, nnx.Module):
                block.layer_number = number  # type: ignore[attr-defined]


def layer_of(block: Any) -> Layer:
    return getattr(block, "layer_number", None)


def window_of(config: ModelConfig, layer: Layer) -> int:
    """0 if it sees every earlier token."""
    return _of_layer("windows", config.windows or (0,), layer)


def rotary_base_of(config: ModelConfig, layer: Layer) -> float:
    return _of_layer("rotary_bases", config.rotary_bases or (config.rotary_base,), layer)


def _of_layer(key: str, pattern: Sequence[Value], layer: Layer) -> Value:
    require(
        layer is not None or len(set(pattern)) == 1,
        f"model.{key} gives each layer its own value, but this cell runs an extra block that has "
        "no layer number. Only the prelude, the cell's `blocks` and the coda are numbered. Give "
        "one value for all layers.",
    )
    return pattern[(layer or 0) % len(pattern)]


def prelude_windows(config: ModelConfig) -> list[int]:
    return [window_of(config, layer) for layer in range(config.prelude)]


def loop_windows(config: ModelConfig, group: int, passes: Sequence[Layer]) -> list[int]:
    """`passes` are the blocks that an iteration runs, by their places among the cell's."""
    first = config.prelude + group * config.blocks
    return [window_of(config, None if each is None else first + each) for each in passes]


def coda_windows(config: ModelConfig) -> list[int]:
    first = config.prelude + config.groups * config.blocks
    return [window_of(config, first + layer) for layer in range(config.coda)]


def for_block(config: ModelConfig, context: Context, block: Any) -> Context:
    layer = layer_of(block)
    if config.rotary_bases:
        base = rotary_base_of(config, layer)
        table = rotary_table(config, config.head_width, context.positions, base)
        context = dataclasses.replace(context, rotary=table)
    window = window_of(config, layer)
    return dataclasses.replace(context, window=window) if window else context


def window_starts(
    config: ModelConfig, mask: Bool[Array, "batch length keys"] | None
) -> dict[int, Int[Array, "batch length"]] | None:
    """Texts that share a row may lie between a token and its context, and take no room."""
    if mask is None or not any(config.windows):
        return None
    counts = jnp.tril(mask).cumsum(-1, dtype=jnp.int32)
    sizes = set(config.windows) - {0}
    return {size: (counts <= counts[..., -1:] - size).sum(-1) for size in sizes}
