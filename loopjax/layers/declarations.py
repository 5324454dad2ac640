"""What each parameter is, as it says itself or as the Flax layer that holds it implies.

A parameter says so through its metadata: `nnx.Param(x, axes=("embed", "ffn"), role="matrix")`.
"""

import dataclasses
import itertools
import math
from typing import Any, get_args

from flax import nnx

from loopjax.errors import require, unknown
from loopjax.layers.parameters import Axes, Role, named_parameters, parts_by_name

# Flax's layers declare nothing, but all of them call their weights by these names.
FLAX_ROLES: dict[str, Role] = {
    "kernel": "matrix",
    **dict.fromkeys(("embedding", "bias", "scale"), "vectors"),
    **dict.fromkeys(("lora_a", "lora_b"), "adapter"),
}


@dataclasses.dataclass(frozen=True)
class Declaration:
    # One for each of the array's axes.
    axes: Axes | None
    role: Role | None
    # Its shape as matrices, [*stack, inputs, outputs], if a mere reshape can give that.
    matrices: tuple[int, ...] | None


def declarations(network: Any) -> dict[str, Declaration]:
    """Those of `named_parameters`. The network may hold mere shapes."""
    variables = parts_by_name(network, nnx.Variable)
    layers = parts_by_name(network, nnx.LinearGeneral | nnx.Einsum)
    found = {}
    for name, x in named_parameters(network).items():
        said = variables[name].get_metadata() if name in variables else {}
        owner, _, attribute = name.rpartition(".")
        implied = "readout" if name.startswith("head.") else FLAX_ROLES.get(attribute)
        role = said.get("role") or implied
        if role is not None and role not in get_args(Role):
            raise unknown(f"role of the parameter {name},", str(role), get_args(Role))
        matrices = _as_matrices(x.shape, layers.get(owner) if attribute == "kernel" else None)
        require(
            matrices or said.get("role") != "matrix",
            f"The parameter {name} has the role 'matrix', but its shape is {x.shape}. Give it the "
            "shape [inputs, outputs] or [stack, inputs, outputs], or leave the role out.",
        )
        found[name] = Declaration(_axes(name, said.get("axes"), x.shape), role, matrices)
    return found


def _axes(name: str, axes: Any, shape: tuple[int, ...]) -> Axes | None:
    """They name the last axes, so a stack of layers is laid out as each layer would be."""
    if axes is None:
        return None
    require(
        isinstance(axes, tuple) and len(axes) <= len(shape),
        f"The parameter {name} of shape {shape} has axes={axes!r}. Give a tuple with a name or "
        "None for each axis, such as ('embed', 'ffn').",
    )
    return (None,) * (len(shape) - len(axes)) + axes


def _as_matrices(shape: tuple[int, ...], layer: Any) -> tuple[int, ...] | None:
    if len(shape) <= 2 or layer is None:
        return shape if len(shape) >= 2 else None
    if isinstance(layer, nnx.LinearGeneral):
        kinds = ["inputs"] * len(layer.in_features) + ["outputs"] * len(layer.out_features)
    else:
        kinds = _einsum_kinds(layer.einsum_str)
    # Neighbouring axes of one kind act as one. All before the last two such count as a stack.
    runs = [(kind, len(list(run))) for kind, run in itertools.groupby(kinds)][-2:]
    if {kind for kind, _ in runs} != {"inputs", "outputs"}:
        return None
    (_, rows), (_, columns) = runs
    stack, matrix = shape[: -rows - columns], shape[-rows - columns :]
    return *stack, math.prod(matrix[:rows]), math.prod(matrix[rows:])


def _einsum_kinds(subscripts: str) -> list[str]:
    operands, _, result = subscripts.partition("->")
    data, kernel = operands.split(",")
    kinds = {(True, False): "inputs", (False, True): "outputs"}
    letters = kernel.rpartition("...")[2]
    return [kinds.get((letter in data, letter in result), "stack") for letter in letters]
