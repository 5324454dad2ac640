"""The weights of one loop: its blocks, and whatever else is applied once an iteration."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.model.block import Hidden, make_blocks, run_blocks
from loopjax.model.cache import StackCache
from loopjax.model.config import ModelConfig
from loopjax.model.context import Context
from loopjax.model.layers import Linear
from loopjax.model.memory import Memory, SharedMemory
from loopjax.model.modulation import ScalarEmbedding
from loopjax.recurrence.loop import Tick


class Group(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width, modulated = config.width, config.modulation != "none"
        self.blocks = make_blocks(config, config.blocks, rngs, looped=True)
        self.adapter = (
            Linear(config, 2 * width, width, rngs, bias=config.adapter_bias)
            if config.injection == "adapter"
            else None
        )
        self.time_embedding = ScalarEmbedding(config, rngs) if modulated else None
        self.step_embedding = ScalarEmbedding(config, rngs) if config.reads_schedule else None
        self.memory = Memory(config, rngs) if config.local_slots or config.global_slots else None
        self.step_scales = (
            None
            if config.step_scale is None
            else nnx.Param(jnp.full(config.loops, config.step_scale, jnp.float32))
        )
        gate_inputs = width + (config.gate == "router")
        self.gate = (
            None if config.gate == "none" else Linear(config, gate_inputs, 1, rngs, bias=True)
        )
        self.gate_hidden = (
            Linear(config, width, width, rngs, bias=True) if config.gate == "mlp" else None
        )
        self.config = config

    def __call__(
        self,
        x: Hidden,
        source: Hidden,
        tick: Tick,
        context: Context,
        cache: StackCache,
        shared_memory: SharedMemory | None,
    ) -> tuple[Hidden, StackCache]:
        """One iteration from state `x`. `source` is what entered the loop."""
        context = dataclasses.replace(context, slot=tick.iteration - 1)
        x = self.inject(x, source)
        if self.memory is not None and shared_memory is not None:
            x = self.memory(x, shared_memory)
        if self.time_embedding is not None:
            context = dataclasses.replace(context, condition=self.condition(tick))
        if self.step_scales is not None:
            scale = jax.nn.softplus(self.step_scales[...][tick.iteration - 1])
            context = dataclasses.replace(context, step_scale=scale)
        return run_blocks(self.blocks, x, context, cache, remat=self.config.remat == "block")

    def condition(self, tick: Tick) -> Float[Array, " width"]:
        assert self.time_embedding is not None
        if self.step_embedding is None:
            return self.time_embedding(tick.iteration - 1.0)
        return self.time_embedding(tick.time) + self.step_embedding(tick.step_size)

    def inject(self, x: Hidden, source: Hidden) -> Hidden:
        if self.adapter is not None:
            return self.adapter(jnp.concatenate([x, source], axis=-1)).astype(jnp.float32)
        return x + source if self.config.injection == "add" else x

    def gate_logit(
        self, x: Hidden, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        """The logit of stopping after `iteration`. A router also sees how far the run has come."""
        assert self.gate is not None
        if self.config.gate == "router":
            progress = (iteration - 1) / jnp.maximum(1, loops - 1)
            x = jnp.concatenate([x, jnp.full((*x.shape[:-1], 1), progress)], axis=-1)
        if self.gate_hidden is not None:
            x = jax.nn.gelu(self.gate_hidden(x))
        return self.gate(x)[..., 0].astype(jnp.float32)
