"""Linear maps. Weights are cast where they are used."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import Field

from loopjax import backend
from loopjax.layers.matmul import grouped_matmul, matmul, only_cast
from loopjax.layers.parameters import Axes, Role
from loopjax.layers.remat import kept
from loopjax.settings import Settings

Hidden = Float[Array, "batch length width"]
# Joining matrices copies them, which is cheap only beside a product with this many rows.
FEWEST_JOINED_ROWS = {"cpu": 256, "gpu": 4096}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearKeys(Settings):
    """The keys that every layer reads.

    Args:
        width: The size of the residual stream.
        bias: Whether all of a block's linear maps have biases.
        init_std: The deviation of a matrix's first weights, by default 1 / sqrt(inputs).
        dtype: The type of matmuls. `auto` is bfloat16 on TPUs and on NVIDIA GPUs from Ampere on,
            and otherwise float32.
    """

    section = "model"

    width: Annotated[int, Field(ge=1, le=2**16)] = 128
    bias: bool = False
    init_std: Annotated[float | None, Field(ge=0)] = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def residual_scale(self) -> float:
        """What multiplies the first weights that write to the stream."""
        return 1.0


def normal(
    rngs: nnx.Rngs,
    shape: tuple[int, ...],
    std: float,
    axes: Axes | None = None,
    role: Role | None = None,
) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=axes, role=role)


class Linear(nnx.Module):
    # A low-rank adapter, which `add_adapters` may give it.
    lora_a: nnx.Param | None = None
    lora_b: nnx.Param | None = None
    # The kernel in the compute type, in the copy of a shipped model that a training step runs.
    cast: Float[Array, "inputs outputs"] | None = None

    def __init__(
        self,
        config: LinearKeys,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = False,
        scale: float = 1.0,
        axes: Axes | None = None,
        role: Role = "matrix",
    ) -> None:
        std = inputs**-0.5 if config.init_std is None else config.init_std
        self.kernel = normal(rngs, (inputs, outputs), scale * std, axes, role)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.dtype = config.dtype

    @property
    def matrix(self) -> Float[Array, "inputs outputs"]:
        """The kernel, for a product. Read it inside the loop, which then sums in float32."""
        return self.kernel[...] if self.cast is None else only_cast(self.kernel[...], self.cast)

    @property
    def is_widened_on_a_cpu(self) -> bool:
        is_narrow = self.kernel.dtype.itemsize < backend.compute_dtype(self.dtype).itemsize
        return is_narrow and backend.platform() == "cpu"

    def matrix_for(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "inputs outputs"]:
        """A CPU's compiler would widen all matrices at once, unless each must wait for its `x`."""
        if not (self.is_widened_on_a_cpu and x.size):
            return self.matrix
        always = jnp.isfinite(jnp.nan_to_num(x.ravel()[0].astype(jnp.float32)))
        return jax.tree.map(lambda stored: jnp.where(always, stored, 0), self.kernel)[...]

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y = matmul("...i,io->...o", x, self.matrix_for(x), self.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = matmul("...i,ir->...r", x, self.lora_a[...], self.dtype)
            y += matmul("...r,ro->...o", kept(narrow), self.lora_b[...], self.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class ExpertLinear(Linear):
    """A linear map for each expert."""

    def __init__(
        self,
        config: LinearKeys,
        experts: int,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        axes: Axes,
        scale: float = 1.0,
    ) -> None:
        std = inputs**-0.5 if config.init_std is None else config.init_std
        shape = experts, inputs, outputs
        self.kernel = normal(rngs, shape, scale * std, ("experts", *axes), "matrix")
        zeros = jnp.zeros((experts, outputs))
        self.bias = nnx.Param(zeros, axes=("experts", None)) if config.bias else None
        self.dtype = config.dtype

    def of_tiles(
        self, x: Float[Array, "tiles size inputs"], owner: Int[Array, " tiles"]
    ) -> Float[Array, "tiles size outputs"]:
        """Each tile meets the map of its `owner`. The owners are in rising order."""
        y = grouped_matmul(x, self.matrix_for(x), owner, self.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = grouped_matmul(x, self.lora_a[...], owner, self.dtype)
            y += grouped_matmul(kept(narrow), self.lora_b[...], owner, self.dtype)
        return y if self.bias is None else y + self.bias[...][owner, None].astype(y.dtype)


def side_by_side(
    linears: Sequence[Linear], x: Float[Array, "*rows inputs"], pays_on: str
) -> Float[Array, "*rows outputs"] | None:
    """All their results from one product, which reads `x` once. None where that would not pay."""
    if backend.platform() != pays_on:
        return None
    is_large = math.prod(x.shape[:-1]) >= max(FEWEST_JOINED_ROWS[pays_on], x.shape[-1])
    # Matrices that the compiler has shared out between devices would have to move.
    are_whole = not backend.splits_tensors() and backend.free_row_shards(len(x)) == 1
    are_plain = all(type(each) is Linear and each.lora_a is None for each in linears)
    if not (is_large and are_whole and are_plain) or linears[0].is_widened_on_a_cpu:
        return None
    kind = backend.compute_dtype(dtype := linears[0].dtype)
    matrices = [linear.matrix.astype(kind) for linear in linears]
    y = matmul("...i,io->...o", x, jnp.concatenate(matrices, axis=1), dtype)
    if all(linear.bias is None for linear in linears):
        return y
    biases = [
        jnp.zeros(matrix.shape[1]) if linear.bias is None else linear.bias[...]
        for linear, matrix in zip(linears, matrices, strict=True)
    ]
    return y + jnp.concatenate(biases).astype(y.dtype)
