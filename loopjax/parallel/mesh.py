"""Chooses a mesh that divides the batch and the model."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh
from jaxtyping import Shaped

from loopjax.backend import AXES, BATCH_AXES, EXPERT_AXIS, batch_axes
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.settings import AtLeastOne, Settings


class MeshShape(NamedTuple):
    """The size of each axis. Later ones lie on faster links."""

    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def row_shards(self) -> int:
        return math.prod(getattr(self, axis) for axis in BATCH_AXES)

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that its mesh has."""
        return {axis: x for axis, x in self._asdict().items() if axis in AXES or x > 1}

    @property
    def described(self) -> str:
        return f"{' x '.join(self.sizes)} = {self}"

    def __str__(self) -> str:
        return " x ".join(map(str, self.sizes.values()))


@dataclasses.dataclass(frozen=True)
class MeshConfig(Settings):
    """How a run is spread over devices.

    Args:
        data, fsdp, tensor: The sizes of the axes. Those that are None are chosen so that every
            device is used.
        gather_once: Whether weights are gathered once before the loop, and not in every iteration.
            Unless you set it, the trainer turns it off where whole weights would not fit.
        expert: Between how many devices a layer's routed experts are shared out. Tokens then go to
            the experts, whose weights stay where they are. This axis splits the batch too.
    """

    section = "mesh"

    data: AtLeastOne | None = None
    fsdp: AtLeastOne | None = None
    tensor: AtLeastOne | None = None
    gather_once: bool = True
    expert: AtLeastOne = 1


def choose_shape(
    config: MeshConfig,
    devices: int,
    batch_size: int,
    micro_batches: int,
    model: ModelConfig | None,
    slices: int = 1,
) -> MeshShape:
    """The least tensor parallelism that works, then the most FSDP. `model` is None for a user's.

    Only the data axis crosses from one of the `slices` to another.
    """
    given = {axis: size for axis in AXES if (size := getattr(config, axis))}
    is_whole = len(given) == len(AXES)
    if config.expert > 1:
        given[EXPERT_AXIS] = config.expert
    asked = " x ".join(f"mesh.{axis}={size}" for axis, size in given.items())
    if is_whole:
        needed = math.prod(given.values())
        require(needed <= devices, f"{asked} needs {needed} devices, but there are {devices}.")
        devices, slices = needed, -(-needed * slices // devices)
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    options = itertools.product(*([given[axis]] if axis in given else divisors for axis in AXES))
    every = (MeshShape(*sizes)._replace(expert=config.expert) for sizes in options)
    shapes = [shape for shape in every if math.prod(shape) == devices]
    shapes.sort(key=lambda shape: (shape.tensor, -shape.fsdp))
    require(shapes, f"{asked} does not divide the {devices} devices.")
    shapes = [shape for shape in shapes if shape.data % slices == 0]
    require(shapes, _crosses_slices(asked, slices))

    fitting = [shape for shape in shapes if not _misfit(shape, model)]
    if not fitting:
        raise UserError(_misfit(shapes[0], model))
    for shape in fitting:
        if batch_size % (shape.row_shards * micro_batches) == 0:
            return shape
    units = {shape.row_shards * micro_batches for shape in fitting}
    sizes = {max(1, round(batch_size / unit)) * unit for unit in units}
    nearest = min(sizes, key=lambda size: (abs(size - batch_size), -size))
    raise UserError(
        f"train.batch_size={batch_size} in {micro_batches} micro-batch(es) cannot be divided over "
        f"{asked or f'any mesh of {devices} devices'}. The nearest batch that works is {nearest}."
    )


def _misfit(shape: MeshShape, model: ModelConfig | None) -> str:
    if shape.expert > 1 and not getattr(model, "experts", 0):
        return (
            f"mesh.expert={shape.expert} needs model.experts, since it splits the experts between "
            "devices."
        )
    if model is None:
        return "" if shape.tensor == 1 else "mesh.tensor must be 1 for a network of your own."
    for axis, key, value in (
        ("tensor", "heads", model.heads),
        ("tensor", "kv_heads", model.key_heads),
        ("tensor", "ffn_width", model.hidden_width),
        ("fsdp", "width", model.width),
        ("expert", "experts", getattr(model, "experts", 0)),
    ):
        if value % (size := getattr(shape, axis)):
            return f"mesh.{axis}={size} does not divide model.{key}={value}. Change one of them."
    return ""


def _crosses_slices(asked: str, slices: int) -> str:
    return (
        f"{asked} does not suit {slices} TPU slices. Only the data axis may cross the slow network "
        f"between them: make mesh.data a multiple of {slices}, and use the whole of each slice."
    )


def count_slices(devices: Sequence[Any] | None = None) -> int:
    """The TPU slices that these devices, or else all devices, belong to."""
    devices = jax.devices() if devices is None else devices
    # GPUs may report a slice for each host, but FSDP across their hosts is usual.
    tpus = [device for device in devices if device.platform == "tpu"]
    return len({getattr(device, "slice_index", 0) for device in tpus}) or 1


def make_mesh(shape: Sequence[int], devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh with Auto axes, so that a user's block needs no sharding annotations.

    Args:
        shape: The sizes of the axes (data, fsdp, tensor), or of those and `expert`.
        devices: Those to lay out. None: all of them.
    """
    devices = jax.devices() if devices is None else devices
    named = MeshShape(*shape)
    return Mesh(device_grid(named, devices), tuple(named.sizes))


def device_grid(shape: MeshShape, devices: Sequence[Any]) -> Shaped[np.ndarray, "*axes"]:
    """As many of the devices as `shape` needs, with its later axes on the faster links."""
    slice_size = len(devices) // count_slices(devices)
    if slice_size < len(devices):
        devices = sorted(devices, key=lambda device: device.slice_index)
    devices = devices[: math.prod(shape)]
    slices, sizes = count_slices(devices), tuple(shape.sizes.values())
    if slices == 1 and not _form_a_box(devices):  # such as 3 of 4 chips, which JAX cannot arrange
        return np.array(devices).reshape(sizes)
    if slices == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    require(
        shape.data % slices == 0 and len(devices) == slices * slice_size,
        _crosses_slices(f"A mesh of {shape}", slices),
    )
    within, across = (shape.data // slices, *sizes[1:]), (slices, *[1] * len(sizes[1:]))
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def _form_a_box(devices: Sequence[Any]) -> bool:
    if devices[0].platform != "tpu":
        return True
    places = np.array([(*device.coords, device.core_on_chip) for device in devices])
    return math.prod(np.ptp(places, axis=0) + 1) == len(devices)


def require_auto_axes(mesh: object) -> None:
    require(
        isinstance(mesh, Mesh) and set(mesh.auto_axes) >= set(AXES),
        f"mesh must be a jax.sharding.Mesh with the Auto axes {AXES}, as loopjax.make_mesh gives, "
        f"not {mesh!r}.",
    )


def row_shards(mesh: Mesh) -> int:
    """Into how many parts it divides a batch."""
    return math.prod(mesh.shape[axis] for axis in batch_axes(mesh))
