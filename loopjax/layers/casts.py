"""Hidden matrices that are cast to the compute type ahead of a loop, and not at each use."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.backend import compute_dtype
from loopjax.layers.linear import Linear
from loopjax.layers.parameters import Module, Parameters, parts_by_name


def types_to_cast(network: Any) -> dict[str, jnp.dtype]:
    """By the kernels' names. A head is left out, as its chunks have a cast of their own."""
    types = {}
    for name, layer in parts_by_name(network, Linear).items():
        kernel, kind = layer.kernel, compute_dtype(layer.dtype)
        if kernel.get_metadata("role") == "matrix" and kind.itemsize < kernel.dtype.itemsize:
            types[f"{name}.kernel"] = kind
    return types


def cast_kernels(network: Any, parameters: Parameters) -> Parameters:
    return {name: parameters[name].astype(kind) for name, kind in types_to_cast(network).items()}


def with_casts(network: Module, casts: Parameters) -> Module:
    """A copy that multiplies by `casts`. Its kernels' gradients are still summed in their type."""
    copy = jax.tree.map(lambda x: x, network)
    for name, layer in parts_by_name(copy, Linear).items():
        if (cast := casts.get(f"{name}.kernel")) is not None:
            layer.cast = nnx.data(cast)
    return copy
