"""Ouro (Zhu et al. 2025): the final norm closes every iteration, and a gate says when to stop."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from loopjax.layers.linear import Hidden, Linear
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration


class LoopNorm(Cell):
    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        return step.model.final_norm(super().run_blocks(x, step, blocks))


class ExitGate(Cell):
    gate: Linear
    gate_hidden: Linear

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self._attach(gate=Linear(config, config.width, 1, rngs, bias=True))
        if config.gate == "mlp":
            self._attach(gate_hidden=Linear(config, config.width, config.width, rngs, bias=True))

    def gate_logit(
        self, state: PyTree, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        x = self.read(state)
        if self.config.gate == "mlp":
            x = jax.nn.gelu(self.gate_hidden(x))
        return self.gate(x)[..., 0].astype(jnp.float32)
