"""Adaptive loops with memory: learned key-value banks, step scales, and a router for each layer."""

import fnmatch
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.layers.linear import Hidden, Linear, normal
from loopjax.layers.matmul import matmul
from loopjax.layers.norms import Norm
from loopjax.layers.parameters import Parameters
from loopjax.layers.scope import Scales
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.model.mechanism import UNIT_SOFTPLUS, Gate, Holder, Mechanism, Weights
from loopjax.model.output import Output
from loopjax.recurrence.loop import Tick

BANK_STD = 0.02
BANKS = ("local", "global")


def _layer_norm(config: ModelConfig) -> Norm:
    return Norm(config.width, config.memory_norm_eps, centre=True)


class Bank(nnx.Module):
    def __init__(self, config: ModelConfig, slots: int, rngs: nnx.Rngs) -> None:
        self.keys = normal(rngs, (slots, config.width), BANK_STD, role="vectors")
        self.values = normal(rngs, (slots, config.width), BANK_STD, role="vectors")

    def __call__(self, query: Hidden, key_norm: Norm, dtype: str) -> Hidden:
        scores = matmul("...d,sd->...s", query, key_norm(self.keys[...]), dtype, exact=True)
        weights = jax.nn.softmax(scores * query.shape[-1] ** -0.5)
        return matmul("...s,sd->...d", weights, self.values[...], dtype)


class SharedMemory(nnx.Module):
    """What all loops share: the query and key norms, and the global bank."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.query_norm, self.key_norm = _layer_norm(config), _layer_norm(config)
        self.bank = Bank(config, config.global_slots, rngs) if config.global_slots else None


class GatedRead(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.project = Linear(config, config.width, config.width, rngs)
        gates = config.width if config.memory_gate == "vector" else 1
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
                total = total + opening * read.project(
                    bank(query, shared.key_norm, read.gate.dtype)
                )
        return total


class Recall(Mechanism):
    """Reads the banks, through gates, before the blocks run."""

    description = "the memory banks (model.local_slots and model.global_slots)"
    joins_with = ("memory_gate", "memory_gate_bias", "memory_norm_eps")
    init_keys = ("memory_gate_bias",)

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        return {"memory": Memory(config, rngs)}

    def shared_weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        return {"memory": SharedMemory(config, rngs)}

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        for name in fnmatch.filter(fresh, "groups.*.memory.*_read.project.kernel"):
            every[name] = jnp.zeros_like(fresh[name])

    def before_blocks(self, cell: Holder, x: Hidden, step: Iteration) -> Hidden:
        return cell.memory(x, step)


def gate_openings(output: Output) -> dict[str, Float[Array, "groups batch length"]] | None:
    """How open the gate onto each bank was, as the mean over iterations."""
    side = output.side
    found = {bank: side[f"{bank}_gate"] for bank in BANKS if f"{bank}_gate" in side}
    return {bank: each.sum(-1) / output.loops for bank, each in found.items()} or None


class StepScales(Mechanism):
    """Each iteration's residual updates have a learned scale."""

    description, depth_limit = "the step scales (model.step_scale)", "step scales"
    counts_iterations = unrolls = True
    init_keys = ("step_scale",)

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        first = jnp.asarray([config.step_scale] * config.loops, jnp.float32)
        return {"step_scales": nnx.Param(first, role="step_scale")}

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        if not has_looped:
            for name in fnmatch.filter(fresh, "groups.*.step_scales"):
                every[name] = fresh[name].at[0].set(UNIT_SOFTPLUS)

    def scales(self, cell: Holder, block: Any, tick: Tick) -> tuple[Scales, Scales]:
        scales = Scales(update=jax.nn.softplus(cell.step_scales[...][tick.iteration - 1]))
        return scales, scales


class Router(Gate):
    """A gate that also sees how far the run has come, and that weights the states."""

    description = "the router, which mixes its states (model.gate)"
    mixes_states, unrolls = True, False

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        return {"gate": Linear(config, config.width + 1, 1, rngs, bias=True)}

    def __call__(
        self, cell: Holder, x: Hidden, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        progress = (iteration - 1) / jnp.maximum(1, loops - 1)
        x = jnp.concatenate([x, jnp.full((*x.shape[:-1], 1), progress)], axis=-1)
        return cell.gate(x)[..., 0].astype(jnp.float32)


RECALL = Recall()
# By the key that turns each on.
MECHANISMS = {"local_slots": RECALL, "global_slots": RECALL, "step_scale": StepScales()}
GATES = {"router": Router()}
SUMMARIES = {"memory_gates": gate_openings}
