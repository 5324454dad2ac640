"""Low-rank adapters (Hu et al. 2021) on a block's matrices: shared, or one for each iteration."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int
from pydantic import Field, NonNegativeInt

from loopjax.errors import UserError, require
from loopjax.layers.declarations import declarations
from loopjax.layers.linear import ExpertLinear, Linear, normal
from loopjax.layers.norms import Norm
from loopjax.layers.parameters import (
    Axes,
    named_parameters,
    parts_by_name,
    trainable,
    with_parameters,
)
from loopjax.limits import MOST_BLOCKS
from loopjax.settings import Settings, Unread

# With an adapter for each iteration, these vectors have an offset for each too.
VECTORS = ("gain", "bias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraKeys(Settings):
    """Adapters.

    Args:
        lora_rank: The rank of an adapter on every matrix of the blocks.
        lora_loops: The first N iterations each have adapters of their own, with offsets to gains
            and biases, and later ones use the last. With 0, all share one set.
        lora_blocks: With `loop`, the prelude and the coda have no adapters.
        applies_to: With `shipped`, adapters, step scales, modulation and the loop's norm reach your
            own code only through loopjax's layers and `run_blocks`. Models that were stored before
            version 0.2 have that value.
    """

    lora_rank: NonNegativeInt = 0
    lora_loops: Annotated[int, Field(ge=0, le=MOST_BLOCKS)] = 0
    lora_blocks: Literal["all", "loop"] = "all"
    applies_to: Literal["all", "shipped"] = "all"

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if not values["model.lora_rank"]:
            yield ["model.lora_loops", "model.lora_blocks"], "without model.lora_rank"
        if not (callable(values["model.block"]) or callable(values["model.cell"])):
            yield ["model.applies_to"], "without a block or a cell of your own"


def _adaptable(block: nnx.Module) -> list[Any]:
    """The layers that hold their own adapters. Modulation differs between iterations already."""
    kinds = Linear, ExpertLinear, Norm
    layers = (module for _, module in nnx.iter_modules(block) if type(module) in kinds)
    return [layer for layer in layers if not _is_stack(layer)]


def _is_stack(layer: Any) -> bool:
    """As `nnx.vmap` makes."""
    return isinstance(layer, Linear) and layer.kernel.ndim > 2 + isinstance(layer, ExpertLinear)


def _zeros(*shape: int, axes: Axes | None = None) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), role="adapter", axes=axes)


def _factors(
    shape: tuple[int, ...], rank: int, rngs: nnx.Rngs, axes: Axes | None = None
) -> dict[str, nnx.Param]:
    *stack, inputs, outputs = shape
    rank = min(rank, inputs, outputs)
    first = normal(rngs, (*stack, inputs, rank), inputs**-0.5, axes, "adapter")
    return {"lora_a": first, "lora_b": _zeros(*stack, rank, outputs, axes=axes)}


def add_adapters(block: Any, config: LoraKeys, rngs: nnx.Rngs, looped: bool) -> None:
    """They start as no change."""
    loops = (config.lora_loops,) if looped and config.lora_loops else ()
    for layer in _adaptable(block):
        if isinstance(layer, Linear):
            # An expert's adapters lie where it does.
            axes = ("experts", None, None) if isinstance(layer, ExpertLinear) else None
            factors = _factors(loops + layer.kernel.shape, config.lora_rank, rngs, axes)
            layer.lora_a, layer.lora_b = map(nnx.data, factors.values())
        for name in VECTORS if loops else ():
            if (vector := getattr(layer, name, None)) is not None:
                axes = vector.get_metadata().get("axes")
                setattr(layer, f"lora_{name}", _zeros(*loops, *vector.shape, axes=axes))
    if config.applies_to == "all" and (own := _own_adapters(block, loops, config.lora_rank, rngs)):
        block.lora_own = nnx.data(own)
    require(
        any(name.endswith(".lora_a") for name in named_parameters(block)),
        f"{type(block).__name__} has no matrix that model.lora_rank could adapt, with "
        f"model.applies_to={config.applies_to}.",
    )


def _own_adapters(
    block: nnx.Module, loops: tuple[int, ...], rank: int, rngs: nnx.Rngs
) -> dict[str, dict[str, nnx.Param]]:
    """For the parameters that a user's code reads, by their names in the block."""
    shipped = {name for name, x in parts_by_name(block, Linear | Norm).items() if not _is_stack(x)}
    adapters, declared = {}, declarations(block)
    for name, x in trainable(block).items():
        is_real = jnp.issubdtype(x.dtype, jnp.floating)
        if name.rpartition(".")[0] in shipped:
            continue
        if x.ndim >= 2 and declared[name].role in (None, "matrix", "readout"):
            shape = declared[name].matrices
            if not (shape and is_real):
                raise UserError(
                    f"model.lora_rank cannot adapt {name} of {type(block).__name__}, which is "
                    "neither a floating-point matrix from inputs to outputs nor a stack of such "
                    "matrices. Give it role='vectors' to leave it as it is."
                )
            adapters[name] = _factors(loops + shape, rank, rngs)
        elif loops and x.ndim == 1 and is_real:
            adapters[name] = {"lora_offset": _zeros(*loops, *x.shape)}
    return adapters


def with_own_adapters(block: Any) -> Any:
    """A copy in which each is added to its parameter, as only the user's code knows its use."""
    if not (adapters := getattr(block, "lora_own", None)):
        return block
    parameters = named_parameters(block)
    for name, adapter in adapters.items():
        if "lora_offset" in adapter:
            change = adapter["lora_offset"][...]
        else:  # With a batch axis, `remat="products"` does not keep it for every iteration.
            a, b = adapter["lora_a"][...][None], adapter["lora_b"][...][None]
            change = jax.lax.batch_matmul(a, b, precision="highest")
        plain = parameters[name]
        parameters[name] = plain + change.reshape(plain.shape).astype(plain.dtype)
    return with_parameters(block, parameters)


def at_iteration(block: Any, number: Int[Array, ""] | int) -> Any:
    """A copy with only the adapters of this iteration, from 1. Any later one has the last."""

    def own(stacked: Any) -> Array:
        return stacked[...][jnp.minimum(number, len(stacked[...])) - 1]

    block = jax.tree.map(lambda x: x, block)
    for module in _adaptable(block):
        if getattr(module, "lora_a", None) is not None and module.lora_a.ndim > module.kernel.ndim:
            module.lora_a, module.lora_b = (
                nnx.Param(own(x)) for x in (module.lora_a, module.lora_b)
            )
        for name in VECTORS:
            if hasattr(module, f"lora_{name}"):
                offset = own(getattr(module, f"lora_{name}"))
                setattr(module, name, nnx.Param(getattr(module, name)[...] + offset))
                delattr(module, f"lora_{name}")
    if hasattr(block, "lora_own"):
        block.lora_own = nnx.data(jax.tree.map(own, block.lora_own))
    return block
