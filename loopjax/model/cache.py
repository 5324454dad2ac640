"""A model's cache for decoding: a slot for each loop, iteration and layer, unless they share."""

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
    config: ModelConfig, passes: int, loops: int, batch: int, capacity: int, reads_logits: bool
) -> LoopCache:
    slots = 1 if config.cache_sharing == "first" else min(loops, config.cache_budget or loops)
    types = config.cell_type.remembered(config) if config.cell else {}
    return LoopCache(
        empty_layers(config, passes, slots, batch, capacity),
        {name: jnp.zeros((batch, capacity), dtype) for name, dtype in types.items()},
        empty_layers(config, config.coda, loops, batch, capacity) if reads_logits else None,
    )
