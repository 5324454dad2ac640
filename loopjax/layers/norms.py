"""RMS norms, layer norms, and scaling to a length of 1."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field

from loopjax.backend import as_matrix, platform
from loopjax.layers.linear import LinearKeys


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormKeys(LinearKeys):
    """The norms of the residual stream.

    Args:
        norm, norm_eps, norm_gains: The norms of the residual stream. `unit` scales to a length
            of 1, where `rms` scales to sqrt(width). Without gains, they have no weights.
        norm_placement: `sandwich` also normalises each update, and `sandwich_sum` each sum. `post`
            normalises the sums alone, and has no final norm.
    """

    norm: Literal["rms", "layer", "unit"] = "rms"
    norm_eps: Annotated[float, Field(ge=0)] = 1e-6
    norm_gains: bool = True
    norm_placement: Literal["pre", "sandwich", "sandwich_sum", "post"] = "pre"

    @property
    def norms_sum(self) -> bool:
        return self.norm_placement in ("sandwich_sum", "post")


class Norm(nnx.Module):
    """RMS norm, or with `centre` a layer norm with a bias. Computed and returned in float32."""

    def __init__(self, width: int, eps: float, *, centre: bool = False, gain: bool = True) -> None:
        self.gain = nnx.Param(jnp.ones(width)) if gain else None
        self.bias = nnx.Param(jnp.zeros(width)) if gain and centre else None
        self.eps, self.centre = eps, centre

    def __call__(
        self, x: Float[Array, "*rows width"], *, replaces_stream: bool = False
    ) -> Float[Array, "*rows width"]:
        shape, x = x.shape, as_matrix(x).astype(jnp.float32)
        if self.centre:
            x = x - x.mean(-1, keepdims=True)
        # A CPU's compiler can fuse a chain of our derivatives, and repeat it at every link.
        is_chained = replaces_stream and platform() == "cpu"
        x = _plain_unit(x, self.eps) if is_chained else _unit(x, self.eps)
        x = x if self.gain is None else x * self.gain[...]
        return (x if self.bias is None else x + self.bias[...]).reshape(shape)


class UnitNorm(Norm):
    """Divides by the square root of the sum of squares and `eps`, and not of their mean."""

    def __call__(
        self, x: Float[Array, "*rows width"], *, replaces_stream: bool = False
    ) -> Float[Array, "*rows width"]:
        x = unit_length(x, self.eps, replaces_stream=replaces_stream)
        return x if self.gain is None else x * self.gain[...]


def unit_length(
    x: Float[Array, "*rows width"], eps: float, *, replaces_stream: bool = False
) -> Float[Array, "*rows width"]:
    width = x.shape[-1]
    return width**-0.5 * Norm(width, eps / width, gain=False)(x, replaces_stream=replaces_stream)


def _plain_unit(x: Float[Array, "*rows width"], eps: float) -> Float[Array, "*rows width"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


_unit = jax.custom_jvp(_plain_unit, nondiff_argnums=(1,))


@_unit.defjvp
def _unit_tangent(eps: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Transposed, this gives one term, where JAX's own rule leaves three to sum."""
    (x,), (tangent,) = primals, tangents
    scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    unit, scaled = x * scale, tangent * scale
    return unit, scaled - unit * (unit * scaled).mean(-1, keepdims=True)


def stream_norm(config: NormKeys, width: int | None = None) -> Norm:
    kind, centre = UnitNorm if config.norm == "unit" else Norm, config.norm == "layer"
    return kind(width or config.width, config.norm_eps, centre=centre, gain=config.norm_gains)
