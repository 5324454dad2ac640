"""LoopFormer: embeddings of time and step size tell each block where it is in its run."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.layers.linear import Hidden, Linear
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.recurrence.loop import Tick, ticks_of
from loopjax.recurrence.plan import Plan

FREQUENCIES = 128


class ScalarEmbedding(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.first = Linear(config, 2 * FREQUENCIES, config.width, rngs, bias=True)
        self.second = Linear(config, config.width, config.width, rngs, bias=True)
        self.scale = config.modulation_scale

    def __call__(self, value: Float[Array, "*loops"]) -> Float[Array, "*loops width"]:
        angles = self.scale * value[..., None] * 10000.0 ** -(jnp.arange(FREQUENCIES) / FREQUENCIES)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        return self.second(jax.nn.silu(self.first(waves))).astype(jnp.float32)


class Modulated(Cell):
    time_embedding: ScalarEmbedding
    step_embedding: ScalarEmbedding

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self._attach(time_embedding=ScalarEmbedding(config, rngs))
        if config.modulation == "time_and_step":
            self._attach(step_embedding=ScalarEmbedding(config, rngs))

    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        if self.config.modulation == "iteration":
            condition = self.time_embedding(step.number - 1.0)
        else:
            condition = self._of_step(step.tick)
        step.context = dataclasses.replace(step.context, condition=condition)
        return super().run_blocks(x, step, blocks)

    def prepare(self, plan: Plan) -> None:
        """Modulation has 30% of a block's weights, which the loop then need not read."""
        super().prepare(plan)
        if self.config.cell or self.config.block:  # It may make other use of the condition.
            return
        ticks, by_index = ticks_of(plan), self.config.modulation == "iteration"
        conditions = (
            self.time_embedding(ticks.iteration - 1.0) if by_index else self._of_step(ticks)
        )
        for block in self.blocks:
            block.modulation.plan(conditions)

    def _of_step(self, tick: Tick) -> Float[Array, "*loops width"]:
        return self.time_embedding(tick.time) + self.step_embedding(tick.step_size)
