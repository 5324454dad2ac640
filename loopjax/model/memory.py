"""Learned key-value banks, read through input-dependent gates at the start of each iteration."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.model.config import ModelConfig
from loopjax.model.layers import Linear, Norm, normal
from loopjax.model.matmul import product

Hidden = Float[Array, "batch length width"]

BANK_STD = 0.02


def _layer_norm(config: ModelConfig) -> Norm:
    return Norm(config.width, config.memory_norm_eps, centre=True)


class Bank(nnx.Module):
    def __init__(self, config: ModelConfig, slots: int, rngs: nnx.Rngs) -> None:
        self.keys = normal(rngs, (slots, config.width), BANK_STD)
        self.values = normal(rngs, (slots, config.width), BANK_STD)
        self.dtype = config.dtype

    def __call__(self, query: Hidden, key_norm: Norm) -> Hidden:
        scores = product("...d,sd->...s", query, key_norm(self.keys[...]), self.dtype, exact=True)
        weights = jax.nn.softmax(scores * query.shape[-1] ** -0.5)
        return product("...s,sd->...d", weights, self.values[...], self.dtype)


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

    def opening(self, x: Hidden) -> Float[Array, "batch length gates"]:
        return jax.nn.sigmoid(self.gate(x))

    def __call__(self, x: Hidden, recalled: Hidden) -> Hidden:
        return self.opening(x) * self.project(recalled)


class Memory(nnx.Module):
    """One loop's own bank, and its gates onto that bank and the global one."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.norm = _layer_norm(config)
        self.bank = Bank(config, config.local_slots, rngs) if config.local_slots else None
        self.local_read = GatedRead(config, rngs) if config.local_slots else None
        self.global_read = GatedRead(config, rngs) if config.global_slots else None

    def __call__(self, x: Hidden, shared: SharedMemory) -> Hidden:
        query, total = shared.query_norm(self.norm(x)), x
        for read, bank in ((self.local_read, self.bank), (self.global_read, shared.bank)):
            if read is not None and bank is not None:
                total = total + read(x, bank(query, shared.key_norm))
        return total

    def openings(self, x: Hidden) -> dict[str, Float[Array, "batch length"]]:
        """How open the gate onto each bank is, as the mean over its channels."""
        reads = {"local": self.local_read, "global": self.global_read}
        return {
            bank: read.opening(x).mean(-1, dtype=jnp.float32)
            for bank, read in reads.items()
            if read is not None
        }
