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
from loopjax.layers.linear import Linear, LinearKeys, side_by_side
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
        elif (joined := side_by_side((self.gate, self.up), rows, pays_on="gpu")) is not None:
            hidden = _swiglu(kept(joined))
        else:
            hidden = activation(kept(self.gate(rows))) * kept(self.up(rows))
        return kept(self.down(hidden)).reshape(x.shape)


@jax.custom_jvp
def _swiglu(joined: Float[Array, "*rows gate_and_up"]) -> Float[Array, "*rows hidden"]:
    gate, up = jnp.split(joined, 2, axis=-1)
    return jax.nn.silu(gate) * up


@_swiglu.defjvp
def _swiglu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Transposed, this writes the gradient in one piece, and not as halves to be joined."""
    pair, tangent = (x.reshape(*x.shape[:-1], 2, -1) for x in (*primals, *tangents))
    # Both halves have the whole shape, or the compiler would store one before broadcasting it.
    is_gate, other = jnp.arange(2)[:, None] == 0, jnp.flip(pair, -2)
    gate = jnp.where(is_gate, pair, other)
    chance = jax.nn.sigmoid(gate)
    slopes = other * chance * jnp.where(is_gate, 1 + gate * (1 - chance), 1)
    return _swiglu(*primals), (slopes * tangent).sum(-2)
