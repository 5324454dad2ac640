"""The types that a trained model computes in and holds its weights in."""

from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.backend import compute_dtype
from loopjax.errors import require
from loopjax.layers.declarations import declarations
from loopjax.layers.int8 import Int8Matrix
from loopjax.layers.linear import Linear
from loopjax.layers.parameters import parts_by_name
from loopjax.model.config import ModelConfig
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import on_mesh_of

DTYPES = ("float32", "bfloat16")
PARAM_DTYPES = (*DTYPES, "int8")
# A matrix with a shorter side, such as a gate's, would save little in int8.
SHORTEST_INT8_SIDE = 8
# By a parameter's role, the axis along which its numbers share a scale.
INT8_AXES = {"matrix": -2, "readout": -2, "vectors": -1, "rows": -1, None: -1}

Model = TypeVar("Model", bound=Network)


def with_dtypes(model: Model, dtype: Any = None, param_dtype: Any = None) -> Model:
    """A copy that computes in `dtype` and holds its matrices in `param_dtype`. None keeps either.

    Vectors are small and are used in float32, so they stay so. `model` may hold mere shapes.
    """
    if dtype is None and param_dtype is None:
        return model
    require(
        isinstance(model, LoopedTransformer),
        "dtype and param_dtype are for loopjax's own transformer. A network of your own chooses "
        "its types, so leave them out.",
    )
    held = None if param_dtype is None else _name("param_dtype", param_dtype, PARAM_DTYPES)
    computed = None if dtype is None else _name("dtype", dtype, ("auto", *DTYPES))

    def cast(x: Any) -> Any:
        if x.ndim < 2 or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x.update(dtype=held) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(held)

    with on_mesh_of(model):
        if held == "int8":
            model = _in_int8(model)
        elif held:
            model = jax.tree.map(cast, _widened(model))
    return reconfigured(model, dtype=computed) if computed else model


def _in_int8(model: Model) -> Model:
    model, declared = jax.tree.map(lambda x: x, model), declarations(model)
    for name, layer, attribute in _parameters_of_known_layers(model):
        parameter, role = getattr(layer, attribute), declared[name].role
        is_large = parameter.ndim >= 2 and min(parameter.shape[-2:]) >= SHORTEST_INT8_SIDE
        if is_large and role in INT8_AXES and jnp.issubdtype(parameter.dtype, jnp.floating):
            setattr(layer, attribute, Int8Matrix(parameter, INT8_AXES[role]))
    return model


def _parameters_of_known_layers(model: Any) -> Iterator[tuple[str, nnx.Module, str]]:
    """Those that are read by indexing alone. A user's code may do more with its own."""
    modules = [(".".join(map(str, path)), module) for path, module in nnx.iter_modules(model)]
    # Adapters are added to the matrices that loopjax's own layers do not hold.
    known = ("loopjax.",) if model.config.lora_rank else ("loopjax.", "flax.nnx.nn.linear")
    for path, layer in modules:
        if type(layer).__module__.startswith(known) and not isinstance(layer, Int8Matrix):
            for attribute, value in list(vars(layer).items()):
                if isinstance(value, nnx.Param):
                    yield f"{path}.{attribute}".removeprefix("."), layer, attribute


def _widened(model: Model) -> Model:
    def is_int8(part: Any) -> bool:
        return isinstance(part, Int8Matrix)

    return jax.tree.map(lambda x: x.widened() if is_int8(x) else x, model, is_leaf=is_int8)


def reconfigured(model: Model, **changes: Any) -> Model:
    """A copy with other settings, of those that no weight depends on."""
    model = jax.tree.map(lambda x: x, model)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            module.dtype = changes.get("dtype", module.dtype)
        elif isinstance(getattr(module, "config", None), ModelConfig):
            module.config = module.config.changed(**changes)  # type: ignore[attr-defined]
    return model


def dtypes_of(model: LoopedTransformer) -> dict[str, str]:
    """What a result records, with `auto` settled for the model's devices."""
    with on_mesh_of(model):
        dtype = compute_dtype(model.config.dtype)
    held = "int8" if parts_by_name(model, Int8Matrix) else model.embedding.dtype.name
    return {"dtype": dtype.name, "param_dtype": held}


def param_dtypes(given: Any) -> list[str | None]:
    """Of one type or of several. None keeps the model's."""
    if given is None:
        return [None]
    several = given if isinstance(given, list | tuple) else [given]
    require(several, "param_dtype is empty. Name a type, or leave it out.")
    return [_name("param_dtype", each, PARAM_DTYPES) for each in several]


def _name(argument: str, value: Any, known: tuple[str, ...]) -> str:
    """Of a name, or of a type such as `jnp.bfloat16`."""
    name = getattr(value, "__name__", str(value))
    require(name in known, f"{argument} must be {' or '.join(known)}, not {name}.")
    return name
