"""Layouts chosen by parameter name, outside the model, and the gather-once gradient."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from loopjax.backend import BATCH_AXES
from loopjax.layers.parameters import Parameters

RULES = (
    (
        r"(query|key|value|up|(ffn|mixer|attention)\.gate)\.kernel$|^head\.kernel$",
        ("fsdp", "tensor"),
    ),
    (r"(out|down)\.kernel$|(^|\.value_table\.)embedding$", ("tensor", "fsdp")),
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


Gradient = Callable[[tuple[Parameters, ...], PyTree, Any], tuple[Parameters, Any, PyTree]]


def gather_once(gradient: Gradient, trained: list[str], mesh: Mesh) -> Gradient:
    """Runs `gradient(models, rows, shared) -> (gradients, sums, rows)` on each device's own rows.

    Weights are gathered before it, and the first model's gradients reduced after it, by
    construction. Left to place those collectives, the TPU compiler repeats them in every iteration.
    """

    def sharded(models: tuple[Parameters, ...], rows: PyTree, shared: Any) -> Any:
        layouts = tuple({n: parameter_spec(n, p.shape, mesh) for n, p in m.items()} for m in models)
        specs = jax.tree.map(lambda layout: _keeping("fsdp", layout), layouts)

        def gather(value: jax.Array, layout: PartitionSpec) -> jax.Array:
            if "fsdp" in layout:
                value = jax.lax.all_gather(value, "fsdp", axis=layout.index("fsdp"), tiled=True)
            return jax.lax.with_sharding_constraint(value, _keeping("tensor", layout))

        def reduce(value: jax.Array, layout: PartitionSpec) -> jax.Array:
            if "fsdp" not in layout:
                return jax.lax.psum(value, BATCH_AXES)
            axis = layout.index("fsdp")
            part = jax.lax.psum_scatter(value, "fsdp", scatter_dimension=axis, tiled=True)
            return jax.lax.psum(part, "data")

        def local(models: tuple[Parameters, ...], rows: PyTree, shared: Any) -> Any:
            gradients, sums, rows = gradient(jax.tree.map(gather, models, layouts), rows, shared)
            reduced = {name: reduce(value, layouts[0][name]) for name, value in gradients.items()}
            return reduced, jax.lax.psum(sums, BATCH_AXES), rows

        by_row = PartitionSpec(BATCH_AXES)
        return jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(specs, by_row, PartitionSpec()),
            out_specs=({name: specs[0][name] for name in trained}, PartitionSpec(), by_row),
            axis_names=set(BATCH_AXES),
            check_vma=False,
        )(models, rows, shared)

    return sharded
