"""The feed-forward layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.backend import as_matrix
from loopjax.layers.linear import Linear, residual_scale
from loopjax.layers.remat import kept
from loopjax.model.config import ModelConfig

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu goes through erfc, which costs several times as much as erf.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "half_relu_squared": lambda x: 0.5 * jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
}


class FeedForward(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, width: int = 0, hidden: int = 0
    ) -> None:
        width, hidden, bias = width or config.width, hidden or config.hidden_width, config.bias
        widens, narrows, scale = ("embed", "ffn"), ("ffn", "embed"), residual_scale(config)
        self.up = Linear(config, width, hidden, rngs, bias=bias, axes=widens)
        gated = config.ffn == "swiglu"
        self.gate = Linear(config, width, hidden, rngs, bias=bias, axes=widens) if gated else None
        self.down = Linear(config, hidden, width, rngs, bias=bias, scale=scale, axes=narrows)
        self.kind = config.ffn

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        activation, rows = ACTIVATIONS[self.kind], as_matrix(x)
        if self.gate is None:
            hidden = activation(kept(self.up(rows)))
        else:
            hidden = activation(kept(self.gate(rows))) * kept(self.up(rows))
        return kept(self.down(hidden)).reshape(x.shape)
