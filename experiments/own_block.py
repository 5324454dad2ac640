"""A block of one's own, written with the public interface alone. Copy this file anywhere."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float
from ml_collections import ConfigDict

import loopjax

Hidden = Float[Array, "batch length width"]


class ParallelBlock(nnx.Module):
    """Attention and the feed-forward layer read the same input, side by side."""

    def __init__(self, config: loopjax.ModelConfig, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.attention = loopjax.Attention(config, rngs)
        # The axes are optional. They let mesh.tensor split these layers as it does attention.
        widens, narrows = {"axes": ("embed", "ffn")}, {"axes": ("ffn", "embed")}
        self.up = nnx.Linear(config.width, config.hidden_width, kernel_metadata=widens, rngs=rngs)
        self.down = nnx.Linear(
            config.hidden_width, config.width, kernel_metadata=narrows, rngs=rngs
        )

    def __call__(self, x: Hidden, context: loopjax.Context, cache: Any) -> tuple[Hidden, Any]:
        normed, (attention, ffn) = self.norm(x), context.scales
        mixed, cache = self.attention(attention.input * normed, context, cache)
        hidden = jax.nn.gelu(self.up(ffn.input * normed))
        return x + attention.update * mixed + ffn.update * self.down(hidden), cache


def get_config(size: str = "tiny") -> ConfigDict:
    return loopjax.load_config(f"lm:{size}", {"model.block": ParallelBlock})
