"""The feed-forward layer."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field

from loopjax.backend import as_matrix
from loopjax.layers.linear import Linear, LinearKeys
from loopjax.layers.remat import kept

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu goes through erfc, which costs several times as much as erf.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "half_relu_squared": lambda x: 0.5 * jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedForwardKeys(LinearKeys):
    """A block's feed-forward layer.

    Args:
        ffn: The activation of the feed-forward layer.
        ffn_width: Its hidden size, by default 4 times `width`.
    """

    ffn: Literal["gelu", "gelu_tanh", "relu", "half_relu_squared", "swiglu"] = "gelu"
    ffn_width: Annotated[int | None, Field(ge=1, le=2**20)] = None

    @property
    def hidden_width(self) -> int:
        return self.ffn_width or 4 * self.width


class FeedForward(nnx.Module):
    """Two linear maps around an activation. Call it as `ffn(x)`.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
        width, hidden: The sizes of its input and of its hidden layer, if not the config's.
    """

    def __init__(
        self, config: FeedForwardKeys, rngs: nnx.Rngs, width: int = 0, hidden: int = 0
    ) -> None:
        width, hidden, bias = width or config.width, hidden or config.hidden_width, config.bias
        widens, narrows, scale = ("embed", "ffn"), ("ffn", "embed"), config.residual_scale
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
