"""Layouts chosen by parameter name, outside the model, and the gather-once gradient."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from loopjax.backend import BATCH_AXES
from loopjax.model.parameters import Parameters

RULES = (
    (r"(query|key|value|up|ffn\.gate)\.kernel$|^head\.kernel$", ("fsdp", "tensor")),
    (r"(out|down)\.kernel$|^embedding$", ("tensor", "fsdp")),
)


def parameter_spec(name: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """Vectors are replicated. An array that no rule names is split over fsdp on its last axis."""
    if len(shape) < 2:
        return PartitionSpec()
    named = (axes for pattern, axes in RULES if len(shape) == 2 and re.search(pattern, name))
    axes = next(named, (*[None] * (len(shape) - 1), "fsdp"))
    return PartitionSpec(
        *(
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(axes, shape, strict=True)
        )
    )


def parameter_shardings(parameters: Mapping[str, Any], mesh: Mesh) -> dict[str, NamedSharding]:
    return {
        name: NamedSharding(mesh, parameter_spec(name, value.shape, mesh))
        for name, value in parameters.items()
    }


def laid_out(shapes: Mapping[str, Any], mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    layouts = parameter_shardings(shapes, mesh)
    return {name: shape.update(sharding=layouts[name]) for name, shape in shapes.items()}


def _keeping(axis: str, spec: PartitionSpec) -> PartitionSpec:
    return PartitionSpec(*(name if name == axis else None for name in spec))


def gathered(parameters: Parameters, mesh: Mesh) -> Parameters:
    """Parameters gathered over fsdp, for a forward pass that should do so before its loop."""
    return {
        name: jax.lax.with_sharding_constraint(
            value, _keeping("tensor", parameter_spec(name, value.shape, mesh))
        )
        for name, value in parameters.items()
    }


Gradient = Callable[[Parameters, PyTree, PyTree], tuple[Parameters, PyTree]]


def gather_once(gradient: Gradient, trained: list[str], mesh: Mesh) -> Gradient:
    """Runs `gradient(parameters, rows, shared) -> (gradients, sums)` on each device's own rows.

    Weights are gathered before it and gradients reduced after it, by construction. Left to place
    those collectives, the TPU compiler repeats them in every iteration of the loop.
    """

    def sharded(parameters: Parameters, rows: PyTree, shared: PyTree) -> tuple[Parameters, PyTree]:
        layouts = {name: parameter_spec(name, p.shape, mesh) for name, p in parameters.items()}
        specs = {name: _keeping("fsdp", layout) for name, layout in layouts.items()}
        split_axis = {name: spec.index("fsdp") for name, spec in specs.items() if "fsdp" in spec}

        def gather(name: str, value: jax.Array) -> jax.Array:
            if name in split_axis:
                value = jax.lax.all_gather(value, "fsdp", axis=split_axis[name], tiled=True)
            return jax.lax.with_sharding_constraint(value, _keeping("tensor", layouts[name]))

        def reduce(name: str, value: jax.Array) -> jax.Array:
            if name not in split_axis:
                return jax.lax.psum(value, BATCH_AXES)
            part = jax.lax.psum_scatter(
                value, "fsdp", scatter_dimension=split_axis[name], tiled=True
            )
            return jax.lax.psum(part, "data")

        def local(
            parameters: Parameters, rows: PyTree, shared: PyTree
        ) -> tuple[Parameters, PyTree]:
            whole = {name: gather(name, value) for name, value in parameters.items()}
            gradients, sums = gradient(whole, rows, shared)
            reduced = {name: reduce(name, value) for name, value in gradients.items()}
            return reduced, jax.lax.psum(sums, BATCH_AXES)

        return jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(specs, PartitionSpec(BATCH_AXES), PartitionSpec()),
            out_specs=({name: specs[name] for name in trained}, PartitionSpec()),
            axis_names=set(BATCH_AXES),
            check_vma=False,
        )(parameters, rows, shared)

    return sharded
