"""Low-rank adapters (Hu et al. 2021) on a block's matrices: shared, or one for each iteration."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from loopjax.errors import require
from loopjax.layers.linear import Linear, normal
from loopjax.layers.norms import Norm
from loopjax.model.config import ModelConfig

# With an adapter for each iteration, these vectors have an offset for each too.
VECTORS = ("gain", "bias")


def _adaptable(block: nnx.Module) -> list[Any]:
    """Not modulation, which differs between iterations already."""
    return [module for _, module in nnx.iter_modules(block) if type(module) in (Linear, Norm)]


def _zeros(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), role="adapter")


def add_adapters(block: nnx.Module, config: ModelConfig, rngs: nnx.Rngs, looped: bool) -> None:
    """They start as no change."""
    loops, modules = (config.lora_loops,) if looped and config.lora_loops else (), _adaptable(block)
    require(
        any(isinstance(module, Linear) for module in modules),
        f"model.lora_rank adapts loopjax's own layers, and {type(block).__name__} has none.",
    )
    for module in modules:
        if isinstance(module, Linear):
            inputs, outputs = module.kernel.shape
            rank = min(config.lora_rank, inputs, outputs)
            module.lora_a = nnx.data(normal(rngs, (*loops, inputs, rank), inputs**-0.5))
            module.lora_b = nnx.data(_zeros(*loops, rank, outputs))
        for name in VECTORS if loops else ():
            if (vector := getattr(module, name, None)) is not None:
                setattr(module, f"lora_{name}", _zeros(*loops, *vector.shape))


def at_iteration(block: Any, number: Int[Array, ""] | int) -> Any:
    """A copy with only the adapters of this iteration, from 1. Any later one has the last."""

    def own(stacked: nnx.Param) -> Array:
        return stacked[...][jnp.minimum(number, len(stacked[...])) - 1]

    block = jax.tree.map(lambda x: x, block)
    for module in _adaptable(block):
        if getattr(module, "lora_a", None) is not None and module.lora_a.ndim == 3:
            module.lora_a, module.lora_b = (
                nnx.Param(own(x)) for x in (module.lora_a, module.lora_b)
            )
        for name in VECTORS:
            if hasattr(module, f"lora_{name}"):
                offset = own(getattr(module, f"lora_{name}"))
                setattr(module, name, nnx.Param(getattr(module, name)[...] + offset))
                delattr(module, f"lora_{name}")
    return block


def adapter_weights(config: ModelConfig) -> int:
    """Those that one pass of a shipped block multiplies by."""
    width = config.width
    return sum(min(config.lora_rank, width, side) * (width + side) for side in config.matrix_sides)
