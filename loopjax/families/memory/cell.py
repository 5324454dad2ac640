"""Adaptive loops with memory: learned key-value banks, step scales, and a router for each layer."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from loopjax.layers.linear import Hidden, Linear, normal
from loopjax.layers.matmul import matmul
from loopjax.layers.norms import Norm
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration

BANK_STD = 0.02
BANKS = ("local", "global")


def _layer_norm(config: ModelConfig) -> Norm:
    return Norm(config.width, config.memory_norm_eps, centre=True)


class Bank(nnx.Module):
    def __init__(self, config: ModelConfig, slots: int, rngs: nnx.Rngs) -> None:
        self.keys = normal(rngs, (slots, config.width), BANK_STD, role="vectors")
        self.values = normal(rngs, (slots, config.width), BANK_STD, role="vectors")
        self.dtype = config.dtype

    def __call__(self, query: Hidden, key_norm: Norm) -> Hidden:
        scores = matmul("...d,sd->...s", query, key_norm(self.keys[...]), self.dtype, exact=True)
        weights = jax.nn.softmax(scores * query.shape[-1] ** -0.5)
        return matmul("...s,sd->...d", weights, self.values[...], self.dtype)


class SharedMemory(nnx.Module):
    """What all loops share: the query and key norms, and the global bank."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.query_norm, self.key_norm = _layer_norm(config), _layer_norm(config)
        self.bank = Bank(config, config.global_slots, rngs) if config.global_slots else None


class GatedRead(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.project = Linear(config, config.width, config.width, rngs)
        gates = config.memory_gate_width
        self.gate = Linear(config, config.width, gates, rngs, scale=0.0)
        self.gate.bias = nnx.data(nnx.Param(jnp.full(gates, config.memory_gate_bias, float)))


class Memory(nnx.Module):
    """One loop's own bank, and its gates onto that bank and the global one."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.norm = _layer_norm(config)
        self.bank = Bank(config, config.local_slots, rngs) if config.local_slots else None
        self.local_read = GatedRead(config, rngs) if config.local_slots else None
        self.global_read = GatedRead(config, rngs) if config.global_slots else None

    def __call__(self, x: Hidden, step: Iteration) -> Hidden:
        shared: SharedMemory = step.model.memory
        query, total = shared.query_norm(self.norm(x)), x
        reads = (self.local_read, self.bank), (self.global_read, shared.bank)
        for name, (read, bank) in zip(BANKS, reads, strict=True):
            if read is not None and bank is not None:
                opening = jax.nn.sigmoid(read.gate(x))
                step.report(f"{name}_gate", opening.mean(-1, dtype=jnp.float32))
                total = total + opening * read.project(bank(query, shared.key_norm))
        return total


class Recall(Cell):
    """Reads the banks, through gates, before the blocks run."""

    memory: Memory

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self._attach(memory=Memory(config, rngs))

    @classmethod
    def shared(cls, config: ModelConfig, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return super().shared(config, rngs) | {"memory": SharedMemory(config, rngs)}

    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        return super().run_blocks(self.memory(x, step), step, blocks)


def gate_openings(
    side: Mapping[str, Float[Array, "groups batch length loops"]], loops: Int[Array, ""]
) -> dict[str, Float[Array, "groups batch length"]] | None:
    """How open the gate onto each bank was, as the mean over iterations."""
    found = {bank: side[f"{bank}_gate"] for bank in BANKS if f"{bank}_gate" in side}
    return {bank: each.sum(-1) / loops for bank, each in found.items()} or None


class StepScales(Cell):
    """Each iteration's residual updates have a learned scale."""

    step_scales: nnx.Param

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        first = jnp.asarray([config.step_scale] * config.loops, jnp.float32)
        self._attach(step_scales=nnx.Param(first, role="step_scale"))

    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        scale = jax.nn.softplus(self.step_scales[...][step.number - 1])
        step.context = dataclasses.replace(step.context, step_scale=scale)
        return super().run_blocks(x, step, blocks)


class Router(Cell):
    """A gate that also sees how far the run has come, and that weights the states."""

    mixes_states = True
    gate: Linear

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self._attach(gate=Linear(config, config.width + 1, 1, rngs, bias=True))

    def gate_logit(
        self, state: PyTree, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        x, progress = self.read(state), (iteration - 1) / jnp.maximum(1, loops - 1)
        x = jnp.concatenate([x, jnp.full((*x.shape[:-1], 1), progress)], axis=-1)
        return self.gate(x)[..., 0].astype(jnp.float32)
