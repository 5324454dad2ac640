"""The keys and values that one layer keeps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from loopjax.backend import compute_dtype, within_shards
from loopjax.layers.attention_keys import AttentionKeys
from loopjax.recurrence.observers import choose


class LayerCache(NamedTuple):
    """One layer's keys and values. A token is stored at its own position in its own row."""

    keys: Float[Array, "batch slots kv_heads capacity head"]
    values: Float[Array, "batch slots kv_heads capacity head"]

    def slot_of(self, index: Int[Array, ""] | int) -> Int[Array, ""] | int:
        """Iterations, counted from 0, take the slots in turn."""
        slots = self.keys.shape[1]
        return index % slots if slots > 1 else 0

    def write(
        self,
        index: Int[Array, ""] | int,
        positions: Int[Array, "#batch length"],
        keys: Float[Array, "batch length kv_heads head"],
        values: Float[Array, "batch length kv_heads head"],
        writes: Bool[Array, "batch length"] | None = None,
        rows: Int[Array, " batch"] | None = None,
    ) -> "LayerCache":
        """A token that `writes` may be leaving, so it fills the slots of later iterations too."""
        (_, slots, _, capacity, _), slot = self.keys.shape, self.slot_of(index)
        if writes is not None:
            every = jnp.arange(slots)[:, None, None]
            slot = jnp.where((every >= index) | (every == slot), every, slots)
            positions = jnp.where(writes, positions, capacity)

        def put(held: Array, rows: Array, positions: Array, new: Array) -> Array:
            # Writes past the capacity are dropped; dynamic_update_slice would overwrite the last.
            where = (rows[:, None], slot, slice(None), positions)
            return held.at[where].set(new.astype(held.dtype), mode="drop")

        pairs = (self.keys, keys), (self.values, values)
        if rows is not None:
            return LayerCache(*(within_shards(put, x, rows, positions, new) for x, new in pairs))
        # A single row gets a second, also dropped: for a lone write XLA copies the whole cache.
        is_lone = positions.size == jnp.size(slot) == 1
        rows = jnp.arange(max(2, len(keys)) if is_lone else len(keys))
        return LayerCache(*(put(x, rows, positions, new) for x, new in pairs))


class TrainingKV(NamedTuple):
    """A layer's cache in a pass with a gradient: what each position had when it last wrote."""

    keys: Float[Array, "batch length kv_heads head"]
    values: Float[Array, "batch length kv_heads head"]

    def write(
        self,
        columns: Int[Array, "batch count"] | None,
        keys: Float[Array, "batch count kv_heads head"],
        values: Float[Array, "batch count kv_heads head"],
        writes: Bool[Array, "batch count"],
    ) -> "TrainingKV":
        """With no `columns`, they are those of whole rows."""
        if columns is None:
            return choose(writes, TrainingKV(keys, values), self)
        where = jnp.arange(len(keys))[:, None], jnp.where(writes, columns, self.keys.shape[1])
        return TrainingKV(
            self.keys.at[where].set(keys, mode="drop"),
            self.values.at[where].set(values, mode="drop"),
        )


StackCache = tuple[Any, ...] | None


def empty_layers(
    config: AttentionKeys, layers: int, slots: int, batch: int, capacity: int
) -> tuple[LayerCache, ...]:
    shape = (batch, slots, config.key_heads, capacity, config.head_width)
    dtype = compute_dtype(config.dtype)
    return tuple(
        LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)
    )


def no_keys_yet(
    config: AttentionKeys, layers: int, batch: int, length: int
) -> tuple[TrainingKV, ...]:
    shape = (batch, length, config.key_heads, config.head_width)
    zeros = jnp.zeros(shape, compute_dtype(config.dtype))
    return (TrainingKV(zeros, zeros),) * layers
