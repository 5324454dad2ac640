"""Keys and values kept for decoding: a slot for each loop, iteration and layer."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from loopjax.backend import compute_dtype
from loopjax.model.config import ModelConfig


class LayerCache(NamedTuple):
    """One layer's keys and values. A token is stored at its own position in its own row."""

    keys: Float[Array, "slots batch kv_heads capacity head"]
    values: Float[Array, "slots batch kv_heads capacity head"]

    def write(
        self,
        slot: Int[Array, ""] | int,
        positions: Int[Array, "#batch length"],
        keys: Float[Array, "batch length kv_heads head"],
        values: Float[Array, "batch length kv_heads head"],
        running: Bool[Array, "batch length"] | None = None,
    ) -> "LayerCache":
        """A token that is `running` may leave at any time, so it fills all later slots too."""
        slots, _, _, capacity, _ = self.keys.shape
        if running is not None:
            every = jnp.arange(slots)[:, None, None]
            slot = jnp.where(every >= slot, every, slots)
            positions = jnp.where(running, positions, capacity)
        # Writes past the capacity are dropped; dynamic_update_slice would overwrite the last one.
        # A single row gets a second, also dropped: for a lone write XLA copies the whole cache.
        rows = jnp.arange(max(2, len(keys)) if positions.size == 1 else len(keys))
        where = (slot, rows[:, None], slice(None), positions)
        return LayerCache(
            self.keys.at[where].set(keys.astype(self.keys.dtype), mode="drop"),
            self.values.at[where].set(values.astype(self.values.dtype), mode="drop"),
        )


StackCache = tuple[LayerCache, ...] | None


class Cache(NamedTuple):
    prelude: StackCache
    groups: tuple[StackCache, ...]
    coda: StackCache
    # The coda again, with a slot for each iteration, for a readout that needs logits after each.
    probe: StackCache = None


def empty_cache(
    config: ModelConfig, batch: int, capacity: int, loops: int, probes: bool = False
) -> Cache:
    def stack(layers: int, slots: int) -> StackCache:
        shape = (slots, batch, config.key_heads, capacity, config.head_width)
        dtype = compute_dtype(config.dtype)
        return tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)
        )

    groups = tuple(stack(config.blocks, loops) for _ in range(config.groups))
    probe = stack(config.coda, loops) if probes else None
    return Cache(stack(config.prelude, 1), groups, stack(config.coda, 1), probe)
