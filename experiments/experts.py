"""A feed-forward layer of experts. Run this file to train it on 1 and on 8 devices."""

import tempfile

import jax
import jax.numpy as jnp
from flax import nnx

import loopjax

EXPERTS = 4


class Experts(nnx.Module):
    """Each token goes to one expert. A loss and a bias with no gradient both even out the load."""

    def __init__(self, config: loopjax.ModelConfig, rngs: nnx.Rngs) -> None:
        width, hidden = config.width, config.hidden_width
        self.router = nnx.Linear(width, EXPERTS, use_bias=False, rngs=rngs)
        self.up = nnx.Param(rngs.normal((EXPERTS, width, hidden)) * width**-0.5)
        self.down = nnx.Param(rngs.normal((EXPERTS, hidden, width)) * hidden**-0.5)
        self.bias = loopjax.Buffer(jnp.zeros(EXPERTS))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array, context: loopjax.Context) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        chances = jax.nn.softmax(self.router(tokens))
        chosen = (chances + self.bias[...]).argmax(-1)
        order, counts = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
        hidden = jax.nn.gelu(jax.lax.ragged_dot(tokens[order], self.up[...], counts))
        mixed = jax.lax.ragged_dot(hidden, self.down[...], counts)[jnp.argsort(order)]

        load = counts / len(tokens)  # This is of the whole batch, on any mesh.
        context.report("load", load)
        context.report("loss", 0.01 * EXPERTS * load @ chances.mean(0))
        self.bias[...] += 0.001 * jnp.sign(1 / EXPERTS - load)
        weight = jnp.take_along_axis(chances, chosen[:, None], axis=1)
        return self.dropout(weight * mixed).reshape(x.shape)


class ExpertBlock(loopjax.Block):
    ffn_type = Experts


def one_step(devices: int, folder: str) -> tuple[dict, loopjax.Network]:
    """Plain descent at a rate of 1, so that the weights move by exactly their gradient."""
    settings = {"model.block": ExpertBlock, "train.steps": 1, "mesh.fsdp": devices}
    settings |= {"mesh.data": 1, "mesh.tensor": 1, "optimizer.kind": "sgd", "optimizer.clip": None}
    settings |= {"optimizer.learning_rate": 1.0, "optimizer.warmup_steps": 0}
    model = loopjax.train("arithmetic:smoke", folder, settings)
    return loopjax.read_metrics(folder)[0], model


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for devices in (1, 8):
        row, _ = one_step(devices, tempfile.mkdtemp())
        print(f"{devices} device(s): loss {row['loss']:.6f}, gradient {row['gradient_norm']:.6f}")
