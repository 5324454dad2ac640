"""Parcae (arXiv 2604.12946): the state decays between iterations, so it cannot blow up."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.families.huginn.cell import Injection
from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.norms import stream_norm
from loopjax.model.config import ModelConfig

FIRST_DECAY = math.sqrt(0.2)


def _identity(config: ModelConfig, rngs: nnx.Rngs) -> Linear:
    layer = Linear(config, config.width, config.width, rngs)
    layer.kernel = layer.kernel.replace(jnp.eye(config.width))
    return layer


class Decay(Injection):
    """A step of dh/dt = -A h + B e, with a learned rate A and step size for each channel."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.log_rate = nnx.Param(jnp.zeros(config.width))
        # Its softplus is the step size.
        self.step_bias = nnx.Param(jnp.full(config.width, math.log(1 / FIRST_DECAY - 1), float))
        self.source_map = _identity(config, rngs)

    def inject(self, state: Hidden, source: Hidden) -> Hidden:
        size = jax.nn.softplus(self.step_bias[...].astype(jnp.float32))
        decay = jnp.exp(-size * jnp.exp(self.log_rate[...].astype(jnp.float32)))
        return decay * state + size * self.source_map(source)


class Parcae(Decay):
    """The loop's input is normed, and the coda reads the state through a matrix."""

    default_options: ClassVar = {"source_norm": True}

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.source_norm = stream_norm(config) if config.options.source_norm else None
        self.state_map = _identity(config, rngs)

    def inject(self, state: Hidden, source: Hidden) -> Hidden:
        return super().inject(
            state, source if self.source_norm is None else self.source_norm(source)
        )

    def read(self, state: Hidden) -> Hidden:
        return self.state_map(state).astype(jnp.float32)
