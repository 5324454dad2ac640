"""RMS and layer norms."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.backend import as_matrix
from loopjax.model.config import ModelConfig


class Norm(nnx.Module):
    """RMS norm, or with `centre` a layer norm with a bias. Computed and returned in float32."""

    def __init__(self, width: int, eps: float, *, centre: bool = False, gain: bool = True) -> None:
        self.gain = nnx.Param(jnp.ones(width)) if gain else None
        self.bias = nnx.Param(jnp.zeros(width)) if gain and centre else None
        self.eps, self.centre = eps, centre

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        shape, x = x.shape, as_matrix(x).astype(jnp.float32)
        if self.centre:
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
        x = x if self.gain is None else x * self.gain[...]
        return (x if self.bias is None else x + self.bias[...]).reshape(shape)


def stream_norm(config: ModelConfig, width: int | None = None, *, gain: bool = True) -> Norm:
    centre, gain = config.norm == "layer", gain and config.norm_gains
    return Norm(width or config.width, config.norm_eps, centre=centre, gain=gain)
