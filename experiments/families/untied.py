"""A block that shares no matrix between iterations, so that any design has an untied twin."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import loopjax


class Untied(loopjax.Block):
    """Each trained iteration has its own attention and feed-forward layer.

    Iterations past the trained depth use the last of them again.
    """

    def __init__(self, config: loopjax.ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        kinds = {"attention": self.attention_type, "ffn": self.ffn_type}
        self.later = nnx.List(
            nnx.Dict({name: kind(config, rngs) for name, kind in kinds.items()})
            for _ in range(config.loops - 1)
        )

    def __call__(self, x: jax.Array, context: loopjax.Context, cache: Any) -> tuple[jax.Array, Any]:
        # The prelude and the coda have no iteration, and use the first layers.
        number = 1 if context.iteration is None else context.iteration
        index = jnp.minimum(number - 1, len(self.later))
        own = jax.tree.map(lambda each: each, self)
        for name in ("attention", "ffn"):
            layers = [getattr(self, name), *(later[name] for later in self.later)]
            setattr(own, name, jax.tree.map(lambda *each: jnp.stack(each)[index], *layers))
        return loopjax.Block.__call__(own, x, context, cache)
