"""From parameters' logical axes to their layouts on a mesh, and the gather-once gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from loopjax.backend import EXPERT_AXIS, batch_axes, free_axes, splits_tensors
from loopjax.errors import unknown
from loopjax.layers.declarations import declarations
from loopjax.layers.parameters import Axes, Parameters, named_parameters

# The axis of the mesh that splits each logical axis.
MESH_AXIS_OF = {
    "embed": "fsdp",
    "heads": "tensor",
    "ffn": "tensor",
    "vocab": "tensor",
    "experts": EXPERT_AXIS,
}

Layouts = Mapping[str, NamedSharding]


def _layout(axes: Axes | None, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """With no `axes` that fit, a vector is replicated, and other arrays end in `embed`."""
    if axes is None or len(axes) != len(shape):
        axes = (*[None] * (len(shape) - 1), "embed") if len(shape) > 1 else ()
    split_by: list[str | None] = []
    for axis, size in zip(axes, shape, strict=False):
        over = axis and MESH_AXIS_OF[axis]
        can_split = over in mesh.shape and over not in split_by and size % mesh.shape[over] == 0
        split_by.append(over if can_split else None)
    return NamedSharding(mesh, PartitionSpec(*split_by))


def _logical_axes(network: Any) -> dict[str, Axes | None]:
    found = {name: declared.axes for name, declared in declarations(network).items()}
    for name, axes in found.items():
        for axis in axes or ():
            if axis not in (None, *MESH_AXIS_OF):
                raise unknown(f"axis of the parameter {name},", str(axis), MESH_AXIS_OF)
    return found


def laid_out(skeleton: Any, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """The parameters of a network that holds mere shapes, each with its sharding."""
    shapes: dict[str, Any] = named_parameters(skeleton)
    layouts = layouts_like(skeleton, shapes, mesh)
    return {name: shape.update(sharding=layouts[name]) for name, shape in shapes.items()}


def layouts_like(network: Any, tree: PyTree, mesh: Mesh) -> PyTree:
    """For arrays that are kept under the names of its parameters, such as an optimizer's."""
    axes = _logical_axes(network)

    def layout(path: tuple, x: jax.ShapeDtypeStruct) -> NamedSharding:
        keys = [part.key for part in path if isinstance(part, jax.tree_util.DictKey)]
        return _layout(next((axes[key] for key in keys if key in axes), None), x.shape, mesh)

    return jax.tree.map_with_path(layout, tree)


def _keeping(layout: NamedSharding, *kept: str) -> PartitionSpec:
    return PartitionSpec(*(axis if axis in kept else None for axis in layout.spec))


def gathered(parameters: Parameters, layouts: Layouts) -> Parameters:
    """Parameters gathered over fsdp, for a forward pass that should do so before its loop."""
    kept = free_axes("tensor", EXPERT_AXIS)
    return {
        name: jax.lax.with_sharding_constraint(value, _keeping(layouts[name], *kept))
        for name, value in parameters.items()
    }


def scattered(gradients: Parameters, layouts: Layouts) -> Parameters:
    """Within `on_own_rows`: this device's part of the sum over fsdp."""

    def scatter(value: jax.Array, spec: PartitionSpec) -> jax.Array:
        if "fsdp" not in spec:
            return jax.lax.psum(value, "fsdp")
        return jax.lax.psum_scatter(value, "fsdp", scatter_dimension=spec.index("fsdp"), tiled=True)

    # Until here a sum is laid out like gathered weights, as the choice of an exchange assumes.
    if splits_tensors():
        gradients = gathered(gradients, layouts)
    return {name: scatter(value, layouts[name].spec) for name, value in gradients.items()}


Gradient = Callable[[tuple[Parameters, ...], PyTree, Any], tuple[Parameters, Any, PyTree]]


def on_own_rows(
    gradient: Gradient, layouts: tuple[Layouts, ...], trained: list[str], mesh: Mesh
) -> Gradient:
    """Runs `gradient(weights, rows, shared) -> (gradients, sums, rows)` on each device's own rows.

    Weights are gathered before it, and it returns the gradients of the first of them `scattered`.
    Left to place those collectives, the TPU compiler repeats them in every iteration.
    """

    def gather(value: jax.Array, layout: NamedSharding) -> jax.Array:
        if "fsdp" in layout.spec:
            value = jax.lax.all_gather(value, "fsdp", axis=layout.spec.index("fsdp"), tiled=True)
        return jax.lax.with_sharding_constraint(value, _keeping(layout, "tensor"))

    def local(weights: tuple[Parameters, ...], rows: PyTree, shared: Any) -> Any:
        gradients, sums, rows = gradient(jax.tree.map(gather, weights, layouts), rows, shared)
        gradients = {name: jax.lax.psum(x, copied_over(name)) for name, x in gradients.items()}
        return gradients, jax.lax.psum(sums, batch_axes(mesh)), rows

    def copied_over(name: str) -> tuple[str, ...]:
        """A device's own experts have met the rows of the others along their axis already."""
        split = "fsdp", *specs[0][name]
        return tuple(axis for axis in batch_axes(mesh) if axis not in split)

    specs = jax.tree.map(lambda layout: _keeping(layout, "fsdp", EXPERT_AXIS), layouts)
    by_row = PartitionSpec(batch_axes(mesh))
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(specs, by_row, PartitionSpec()),
        out_specs=({name: specs[0][name] for name in trained}, PartitionSpec(), by_row),
        axis_names=set(batch_axes(mesh)),
        check_vma=False,
    )
