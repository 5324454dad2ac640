"""A cell of one's own: a fast state that the blocks rewrite, and a slow one that follows it."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

import loopjax

State = tuple[jax.Array, jax.Array]  # Slow and fast, each [batch, length, width].


class TwoStates(loopjax.Cell):
    default_options: ClassVar = {"settling": 0.01}

    def __init__(self, config: loopjax.ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.rate = nnx.Param(jnp.zeros(config.width))

    def start(self, source: jax.Array, keys: jax.Array | None) -> State:
        return source, jnp.zeros_like(source)

    def __call__(self, state: State, step: loopjax.Iteration) -> State:
        slow, fast = state
        fast = self.run_blocks(slow + fast + step.source, step)
        change = jax.nn.sigmoid(self.rate[...]) * (fast - slow)
        step.report("loss", self.config.options.settling * jnp.square(change).mean(-1))
        return slow + change, fast

    def read(self, state: State) -> jax.Array:
        return state[0]


def get_config(size: str = "tiny") -> ConfigDict:
    return loopjax.load_config(f"lm:{size}", {"model.cell": TwoStates})
