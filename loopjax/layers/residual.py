"""How a block's layers read the residual stream and write to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.backend import as_matrix
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.norms import Norm, stream_norm
from loopjax.model.config import ModelConfig


class Residual(NamedTuple):
    norm: Norm | None
    post_norm: Norm | None
    norms_sum: bool
    gate: Float[Array, "*#width"] | float
    gain: Float[Array, "*#width"] | float

    def read(self, x: Hidden) -> Hidden:
        if self.norm is None:
            return x
        return _times(1 + self.gain, self.norm(as_matrix(x)), x.shape).reshape(x.shape)

    def add(self, x: Hidden, update: Hidden) -> Hidden:
        stream, update = as_matrix(x), as_matrix(update)
        if self.post_norm is None:
            stream += _times(self.gate, update, x.shape)
        elif self.norms_sum:
            stream = self.post_norm(stream + _times(self.gate, update, x.shape))
        else:
            stream += _times(self.gate, self.post_norm(update), x.shape)
        return stream.reshape(x.shape)


def layer_norms(config: ModelConfig, width: int) -> tuple[Norm | None, Norm | None]:
    """The norm before a layer and the one after it, where the config has them."""
    placement, gain = config.norm_placement, config.modulation == "none"
    before = None if placement == "post" else stream_norm(config, width, gain=gain)
    return before, None if placement == "pre" else stream_norm(config, width)


def _times(factor: Array | float, matrix: Array, shape: tuple[int, ...]) -> Array:
    """A factor for each row of the batch needs the axes that `as_matrix` joined."""
    return factor * matrix if jnp.ndim(factor) < 2 else as_matrix(factor * matrix.reshape(shape))


def _gates_and_gains(signals: Float[Array, "*rows signals"]) -> Float[Array, "2 2 *rows width"]:
    return jnp.moveaxis(signals.reshape(*signals.shape[:-1], 2, 2, -1), (-3, -2), (0, 1))


class Modulation(Linear):
    """From an iteration's condition to a gate and a gain for each of a block's two layers."""

    # Its output at each iteration, in a copy that serves one plan.
    _planned: Float[Array, "loops *rows signals"] | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        scale = float(config.modulation_init == "normal")
        super().__init__(config, config.width, 4 * config.width, rngs, bias=True, scale=scale)

    def signals(self, context: Context) -> Float[Array, "2 2 *rows width"]:
        assert context.condition is not None
        if self._planned is None:
            return _gates_and_gains(self._of(context.condition))
        return self.planned_signals(context.slot)

    def planned_signals(self, slot: Int[Array, ""] | int) -> Float[Array, "2 2 *rows width"]:
        assert self._planned is not None
        return _gates_and_gains(self._planned[slot])

    def plan(self, conditions: Float[Array, "loops width"]) -> None:
        """From now on, each iteration's signals are looked up and not computed."""
        self._planned = nnx.data(self._of(conditions))

    def _of(self, condition: Float[Array, "*loops width"]) -> Float[Array, "*loops signals"]:
        return self(jax.nn.silu(condition)).astype(jnp.float32)
