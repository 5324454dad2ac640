"""A model's cache for decoding: a slot for each loop, iteration and layer, unless they share."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from loopjax.layers.cache import StackCache, empty_layers
from loopjax.model.config import ModelConfig


class LoopCache(NamedTuple):
    """What one loop writes to. Every array begins with the batch."""

    # One for each pass of a block.
    layers: StackCache = None
    # The cell's own numbers for each token.
    remembered: dict[str, Shaped[Array, "batch capacity"]] | None = None
    # The coda again, with a slot for each iteration, for a readout that needs logits after each.
    readout: StackCache = None


class Cache(NamedTuple):
    prelude: StackCache
    groups: tuple[LoopCache, ...]
    coda: StackCache


def empty_loop_cache(
    config: ModelConfig,
    windows: Sequence[int],
    readout_windows: Sequence[int] | None,
    loops: int,
    batch: int,
    capacity: int,
    ahead: int = 0,
) -> LoopCache:
    """`windows` has one for each pass of a block, and `readout_windows` for the coda's layers."""
    has_one = config.cache_sharing in ("first", "last")
    slots = 1 if has_one else min(loops, config.cache_budget or loops)
    types = config.cell_type.remembered(config) if config.cell else {}
    sizes = batch, capacity, ahead
    return LoopCache(
        empty_layers(config, windows, slots, *sizes),
        {name: jnp.zeros((batch, capacity), dtype) for name, dtype in types.items()},
        None if readout_windows is None else empty_layers(config, readout_windows, loops, *sizes),
    )


def cache_of_whole_rows(
    config: ModelConfig, passes: int, loops: int, batch: int, length: int, reads_logits: bool
) -> LoopCache:
    """For a pass that is given none. It has a place for every token, whatever the windows."""
    readout = [0] * config.coda if reads_logits else None
    return empty_loop_cache(config, [0] * passes, readout, loops, batch, length)
