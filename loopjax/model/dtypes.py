"""The types that a trained model computes in and holds its weights in."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.backend import compute_dtype
from loopjax.errors import require
from loopjax.layers.linear import Linear
from loopjax.model.config import ModelConfig
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import on_mesh_of

DTYPES = ("float32", "bfloat16")

Model = TypeVar("Model", bound=Network)


def with_dtypes(model: Model, dtype: Any = None, param_dtype: Any = None) -> Model:
    """A copy that computes in `dtype` and holds its matrices in `param_dtype`. None keeps either.

    Vectors are small and are used in float32, so they stay so. `model` may hold mere shapes.
    """
    if dtype is None and param_dtype is None:
        return model
    require(
        isinstance(model, LoopedTransformer),
        "dtype and param_dtype are for the transformer. A network of your own chooses its types.",
    )
    held = None if param_dtype is None else _name("param_dtype", param_dtype, DTYPES)
    computed = None if dtype is None else _name("dtype", dtype, ("auto", *DTYPES))

    def cast(x: Any) -> Any:
        if held is None or x.ndim < 2 or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x.update(dtype=held) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(held)

    with on_mesh_of(model):
        model = jax.tree.map(cast, model)
    return reconfigured(model, dtype=computed) if computed else model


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
    return {"dtype": dtype.name, "param_dtype": model.embedding.dtype.name}


def _name(argument: str, value: Any, known: tuple[str, ...]) -> str:
    """Of a name, or of a type such as `jnp.bfloat16`."""
    name = getattr(value, "__name__", str(value))
    require(name in known, f"{argument} must be {' or '.join(known)}, not {name}.")
    return name
