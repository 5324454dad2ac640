"""What the model needs to know of the devices that it is being compiled for."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

TENSOR_AXIS, EXPERT_AXIS = "tensor", "expert"
# Every mesh has these. Only one that shares out experts has their axis too.
AXES = ("data", "fsdp", TENSOR_AXIS)
BATCH_AXES = ("data", "fsdp", EXPERT_AXIS)


def batch_axes(mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """Those that split a batch, of this mesh or else of the current one."""
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    return tuple(name for name in BATCH_AXES if name in mesh.axis_names)


def platform() -> str:
    """The current mesh's platform, which is not this process's when compiling for a TPU offline."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        return jax.default_backend()
    kind = device.device_kind.lower()
    return "tpu" if kind.startswith("tpu") else "cpu" if kind == "cpu" else "gpu"


def is_ampere_or_later() -> bool:
    """Earlier GPUs, such as Colab's T4, have neither bfloat16 units nor cuDNN attention."""
    device, target = jax.local_devices()[0], jax.sharding.get_abstract_mesh().abstract_device
    if target is not None and target.device_kind != device.device_kind:
        return True  # It is only described, and `loopjax plan` describes no earlier one.
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8


def compute_dtype(name: str) -> jnp.dtype:
    if name == "auto":
        fast = platform() == "tpu" or (platform() == "gpu" and is_ampere_or_later())
        name = "bfloat16" if fast else "float32"
    return jnp.dtype(name)


def precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Accelerators round float32 products unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def free_axes(*names: str) -> tuple[str, ...]:
    """Those of `names` that the compiler still partitions: in the mesh, and in no `shard_map`."""
    return tuple(name for name in names if name in jax.sharding.get_abstract_mesh().auto_axes)


def splits_tensors() -> bool:
    """Whether heads, hidden units and the vocabulary are shared out between devices."""
    return jax.sharding.get_abstract_mesh().shape.get(TENSOR_AXIS, 1) > 1


def free_row_shards(rows: int) -> int:
    """The parts that the compiler still splits a batch of `rows` into: 1 if it cannot."""
    mesh = jax.sharding.get_abstract_mesh()
    shards = math.prod(mesh.shape[axis] for axis in free_axes(*BATCH_AXES))
    return 1 if rows % shards else shards


def shard_rows(x: Shaped[Array, "batch ..."]) -> Shaped[Array, "batch ..."]:
    """Keeps activations split by example, so that the compiler moves weights instead."""
    if free_row_shards(len(x)) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(free_axes(*BATCH_AXES)))


def shard_first_axis(x: Shaped[Array, "shards ..."]) -> Shaped[Array, "shards ..."]:
    """Like `shard_rows`, but the compiler may split the other axes as it likes."""
    if free_row_shards(len(x)) == 1:
        return x
    others = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
    return jax.lax.with_sharding_constraint(x, PartitionSpec(free_axes(*BATCH_AXES), *others))


def within_shards(function: Callable[..., Array], batch: Array, *others: PyTree) -> Array:
    """`function` is given each device's rows of `batch`, from 0, and its share of the others."""
    shards = free_row_shards(len(batch))
    if shards == 1:
        return function(batch, *others)
    parts = jax.tree.map(lambda x: x.reshape(shards, -1, *x.shape[1:]), (batch, *others))
    return jax.lax.collapse(jax.vmap(function)(*parts), 0, 2)


def as_matrix(x: Shaped[Array, "*rows width"]) -> Shaped[Array, "..."]:
    """On a CPU, `x` with its rows along one axis. Elsewhere, `x`.

    Given more axes, XLA's CPU backend transposes activations for each weight's gradient, and takes
    sums up to ten times more slowly.
    """
    return x.reshape(-1, x.shape[-1]) if platform() == "cpu" else x
