"""Where a language model runs, and the few shapes that it is compiled for."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from loopjax.errors import require
from loopjax.model.network import Network
from loopjax.model.weights_mesh import holding_mesh
from loopjax.parallel.cores import device_count
from loopjax.parallel.hosts import require_every_device
from loopjax.parallel.mesh import MeshShape, make_mesh, require_auto_axes, row_shards

LENGTH_STEP = 1024


def mesh_with_shape(shape: Sequence[int] | None, devices: Sequence[Any] | None = None) -> Mesh:
    """With no shape, every device holds the whole model and takes its own rows."""
    count = len(devices) if devices else device_count()
    shape = shape or MeshShape(data=count)
    require(
        len(shape) in (3, 4) and min(shape) >= 1 and math.prod(shape) <= count,
        f"The mesh {','.join(map(str, shape))} cannot be used. Give three or four sizes, as "
        "DATA,FSDP,TENSOR[,EXPERT]. Each must be at least 1, and their product must not exceed "
        f"the {count} device(s).",
    )
    require_every_device(tuple(shape))
    return make_mesh(shape, devices)


def mesh_of(model: Network | list[jax.Array]) -> Mesh:
    """The mesh that holds the parameters, or else one made of the device that does."""
    if (mesh := holding_mesh(model)) is not None:
        require_auto_axes(mesh)
        return mesh
    sharding = getattr(jax.tree.leaves(model)[0], "sharding", None)
    return make_mesh(MeshShape(), list(sharding.device_set) if sharding else jax.local_devices())


def hardware_of(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def whole_shards(mesh: Mesh, rows: int) -> int:
    """The least number from `rows` on that the mesh divides."""
    return row_shards(mesh) * math.ceil(rows / row_shards(mesh))


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def length_bucket(length: int) -> int:
    """As `bucket`, but in even steps for long rows, where doubling would waste gigabytes."""
    return min(bucket(length), -(-length // LENGTH_STEP) * LENGTH_STEP)
