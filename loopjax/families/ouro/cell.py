"""Ouro (Zhu et al. 2025): a gate says when to stop. Its other part is `model.loop_norm`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.layers.linear import Hidden, Linear
from loopjax.model.config import ModelConfig
from loopjax.model.mechanism import Gate, Holder, Weights


class LinearGate(Gate):
    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        return {"gate": Linear(config, config.width, 1, rngs, bias=True)}

    def __call__(
        self, cell: Holder, x: Hidden, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        return cell.gate(x)[..., 0].astype(jnp.float32)


class TwoLayerGate(LinearGate):
    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        last = super().weights(config, rngs)
        return last | {"gate_hidden": Linear(config, config.width, config.width, rngs, bias=True)}

    def flops(self, config: ModelConfig) -> int:
        return 2 * config.width * (config.width + 1)

    def __call__(
        self, cell: Holder, x: Hidden, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        return super().__call__(cell, jax.nn.gelu(cell.gate_hidden(x)), iteration, loops)


GATES = {"linear": LinearGate(), "mlp": TwoLayerGate()}
EXAMPLES = {"two_layer_gate": {"gate": "mlp", "injection": "add"}}
