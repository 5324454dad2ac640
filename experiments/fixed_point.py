"""A cell that is trained at its fixed point. Run this file to compare its two gradients."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

import loopjax


class Settling(loopjax.Cell):
    """The blocks see the input whole and the state at half its size, so the state settles."""

    def __call__(self, state: jax.Array, step: loopjax.Iteration) -> jax.Array:
        return self.run_blocks(step.source + jnp.tanh(state) / 2, step)


def get_config(size: str = "tiny") -> ConfigDict:
    keys = {"model.cell": Settling, "model.loops": 32, "depth.kind": "fixed_point"}
    return loopjax.load_config(f"lm:{size}", keys)


def gradient(model: loopjax.Network, tokens: jax.Array, plan: loopjax.Plan) -> loopjax.Network:
    def loss(model: loopjax.Network) -> jax.Array:
        logits = model(tokens[:, :-1], plan=plan).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return jax.jit(jax.grad(loss))(model)


def gradient_error(tolerance: float = 1e-5, loops: int = 200) -> float:
    """The greatest relative distance of any weight's implicit gradient from its unrolled one."""
    sizes: dict = {"vocab_size": 32, "context": 16, "width": 16, "heads": 2, "blocks": 1}
    config = loopjax.ModelConfig(**sizes, cell=Settling, embedding_std=1.0, dtype="float32")
    model = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    tokens = jax.random.randint(jax.random.key(0), (4, 17), 0, config.vocab_size)

    implicit = gradient(model, tokens, loopjax.Plan.until_converged(loops, tolerance))
    unrolled = gradient(model, tokens, loopjax.Plan.fixed(loops))
    errors = jax.tree.map(
        lambda ours, exact: jnp.linalg.norm(ours - exact) / jnp.linalg.norm(exact),
        implicit,
        unrolled,
    )
    return float(jnp.max(jnp.array(jax.tree.leaves(errors))))


if __name__ == "__main__":
    print(f"The implicit gradient is within {gradient_error():.1e} of that through 200 loops.")
