"""A block that shares no matrix between iterations, so that any design has an untied twin."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import loopjax
from loopjax.families.loom.cell import LoomBlock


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
        own = jax.tree.map(lambda each: each, self)
        _take_layers(self.later, context, attention=own, ffn=own)
        return loopjax.Block.__call__(own, x, context, cache)


class UntiedLoom(LoomBlock):
    """Each iteration has its own attention and experts, as it has its own router in any case."""

    def __init__(self, config: loopjax.ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        others: list[Any] = [LoomBlock(config, rngs) for _ in range(config.loops - 1)]
        self.later = nnx.List(
            nnx.Dict(attention=other.attention, experts=other.ffn.experts, shared=other.ffn.shared)
            for other in others
        )

    def __call__(self, x: Any, context: loopjax.Context, cache: Any) -> tuple[Any, Any]:
        own = jax.tree.map(lambda each: each, self)
        _take_layers(self.later, context, attention=own, experts=own.ffn, shared=own.ffn)
        return LoomBlock.__call__(own, x, context, cache)


def _take_layers(later: nnx.List, context: loopjax.Context, **holders: nnx.Module) -> None:
    """Gives each holder this iteration's layer of that name. Outside the loop it is the first."""
    index = jnp.minimum(context.slot, len(later))
    for name, holder in holders.items():
        layers = [getattr(holder, name), *(each[name] for each in later)]
        setattr(holder, name, jax.tree.map(lambda *each: jnp.stack(each)[index], *layers))
