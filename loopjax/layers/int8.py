"""A matrix that is held in 8 bits, and widened where it is read."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int8

LARGEST_CODE = 127


class Int8Matrix(nnx.Module):
    """Stands in for a parameter. It has a scale for each output, or for each row of a table."""

    def __init__(self, parameter: nnx.Param, axis: int) -> None:
        """The numbers along `axis` share a scale. `parameter` may hold a mere shape."""
        value, said = parameter.get_value(), parameter.get_metadata()
        is_shape = isinstance(value, jax.ShapeDtypeStruct)
        codes, scales = (quantized.eval_shape if is_shape else quantized)(value, axis)
        self.codes = nnx.Param(codes, axes=said.get("axes"), role=said.get("role"))
        self.scales = nnx.Param(scales, axes=said.get("axes"), role=said.get("role"))
        self.axis = axis

    def __getitem__(self, index: Any) -> Float[Array, "..."]:
        scales = jnp.broadcast_to(self.scales[...], self.shape)
        return self.codes[...][index] * scales[index]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def dtype(self) -> jnp.dtype:
        return self.codes.dtype

    def widened(self) -> nnx.Param:
        said = self.codes.get_metadata()
        return nnx.Param(self[...], axes=said["axes"], role=said["role"])


@functools.partial(jax.jit, static_argnums=1)
def quantized(
    x: Float[Array, "*stack rows columns"], axis: int
) -> tuple[Int8[Array, "*stack rows columns"], Float[Array, "*stack _ _"]]:
    """Rounds to the nearest multiple of a scale, which puts the largest number at 127."""
    x = x.astype(jnp.float32)
    scales = jnp.abs(x).max(axis, keepdims=True) / LARGEST_CODE
    codes = jnp.round(x / jnp.where(scales > 0, scales, 1))
    return codes.astype(jnp.int8), scales
