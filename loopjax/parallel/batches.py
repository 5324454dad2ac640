"""Putting a batch on a mesh, of which this host may hold only some devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from loopjax.backend import batch_axes


def batch_spec(value: Any, mesh: Mesh) -> PartitionSpec:
    """A batch's scalars belong to all examples; every other array has one row for each."""
    return PartitionSpec(batch_axes(mesh)) if np.ndim(value) else PartitionSpec()


def own_rows(mesh: Mesh, batch_size: int) -> Int[np.ndarray, " rows"]:
    """The rows that this host's devices work on, in order. They need not be adjacent."""
    layout, rows = NamedSharding(mesh, PartitionSpec(batch_axes(mesh))), np.arange(batch_size)
    parts = layout.addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([rows[part] for part in parts]))


def place_batch(
    batch: Mapping[str, Any], mesh: Mesh, batch_size: int | None = None
) -> dict[str, jax.Array]:
    """`batch` is whole, or else holds `own_rows(mesh, batch_size)`."""
    layouts = {name: NamedSharding(mesh, batch_spec(value, mesh)) for name, value in batch.items()}
    if not mesh.is_multi_process:
        return jax.device_put(dict(batch), layouts)

    def place(value: np.ndarray, layout: NamedSharding) -> jax.Array:
        shape = (batch_size or len(value), *value.shape[1:]) if value.ndim else ()
        return jax.make_array_from_process_local_data(layout, value, shape)

    return {name: place(np.asarray(value), layouts[name]) for name, value in batch.items()}
