"""The keys and values that one layer keeps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from loopjax.backend import compute_dtype, within_shards
from loopjax.errors import require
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
            return type(self)(*(within_shards(put, x, rows, positions, new) for x, new in pairs))
        # A single row gets a second, also dropped: for a lone write XLA copies the whole cache.
        is_lone = positions.size == jnp.size(slot) == 1
        rows = jnp.arange(max(2, len(keys)) if is_lone else len(keys))
        return type(self)(*(put(x, rows, positions, new) for x, new in pairs))


class RingCache(LayerCache):
    """That of a layer with a window. A token is stored at its position modulo the ring's size.

    What the ring has beyond the window is room for tokens that lie ahead of a query, as drafts do.
    """

    @property
    def size(self) -> int:
        return self.keys.shape[3]

    def places(
        self, positions: Int[Array, "#batch length"], live: Bool[Array, "batch length"] | None
    ) -> Int[Array, "#batch length"]:
        """Padding, and a token that a later one would overwrite, lie past the end."""
        positions = positions if live is None else jnp.where(live, positions, -1)
        is_kept = (positions >= 0) & (positions > positions.max(1, keepdims=True) - self.size)
        return jnp.where(is_kept, positions % self.size, self.size)

    def visible(
        self, positions: Int[Array, "#batch length"], window: int
    ) -> Bool[Array, "#batch length size"]:
        require(
            window + positions.shape[1] - 1 <= self.size,
            f"A cache of {self.size} positions with a window of {window} cannot take "
            f"{positions.shape[1]} tokens at once, since the later ones would overwrite keys "
            "that the first still needs. Feed fewer at a time.",
        )
        ages = (positions[..., None] - jnp.arange(self.size)) % self.size
        return (ages < window) & (ages <= positions[..., None])

    def unwound(self, capacity: int) -> LayerCache:
        """An empty cache of the same layer, with a place for every position."""
        shape = (*self.keys.shape[:3], capacity, self.keys.shape[4])
        return LayerCache(*(jnp.zeros(shape, x.dtype) for x in self))

    def wound(self, whole: LayerCache, last: Int[Array, " batch"]) -> "RingCache":
        """The tokens of `whole` that end at each row's position `last`."""
        positions = last[:, None] - (last[:, None] - jnp.arange(self.size)) % self.size
        at = jnp.maximum(positions, 0)[:, None, None, :, None]
        return RingCache(*(jnp.take_along_axis(x, at, 3) for x in whole))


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
    config: AttentionKeys,
    windows: Sequence[int],
    slots: int,
    batch: int,
    capacity: int,
    ahead: int = 0,
) -> tuple[LayerCache, ...]:
    """One for each of `windows`. A ring has room for so many tokens `ahead` of a query."""

    def empty(window: int) -> LayerCache:
        is_ring = 0 < window < capacity - ahead
        kind, size = (RingCache, window + ahead) if is_ring else (LayerCache, capacity)
        shape = (batch, slots, config.key_heads, size, config.head_width)
        return kind(*(jnp.zeros(shape, compute_dtype(config.dtype)) for _ in "kv"))

    return tuple(map(empty, windows))


def no_keys_yet(
    config: AttentionKeys, layers: int, batch: int, length: int
) -> tuple[TrainingKV, ...]:
    shape = (batch, length, config.key_heads, config.head_width)
    zeros = jnp.zeros(shape, compute_dtype(config.dtype))
    return (TrainingKV(zeros, zeros),) * layers
