"""Huginn (Geiping et al. 2025): the loop's input is injected again at every iteration."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from loopjax.layers.linear import Hidden, Linear
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration


class Injection(Cell):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        if config.injection == "adapter":
            width = config.width
            self.adapter = Linear(config, 2 * width, width, rngs, bias=config.adapter_bias)

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> Hidden:
        if keys is None or not self.config.state_std:
            return jnp.zeros_like(source)
        draw = functools.partial(jax.random.truncated_normal, lower=-3, upper=3)
        return self.config.state_std * jax.vmap(lambda key: draw(key, shape=source.shape[1:]))(keys)

    def __call__(self, state: Hidden, step: Iteration) -> Hidden:
        return self.run_blocks(self.inject(state, step.source), step)

    def inject(self, state: Hidden, source: Hidden) -> Hidden:
        if self.config.injection == "add":
            return state + source
        return self.adapter(jnp.concatenate([state, source], axis=-1)).astype(jnp.float32)
