"""The block of MLP-Mixer (Tolstikhin et al. 2021): a feed-forward layer across positions."""

from typing import Any, ClassVar

from flax import nnx

from loopjax.errors import require
from loopjax.layers.context import Context
from loopjax.layers.experts import Experts, feed_forward
from loopjax.layers.feed_forward import FeedForward
from loopjax.layers.linear import Hidden
from loopjax.layers.residual import Residual, layer_norms
from loopjax.model.config import ModelConfig


class MixerBlock(nnx.Module):
    """It has weights for each position, so every row must be as long as `model.context`."""

    default_options: ClassVar = {"mixer_width": 256}
    attends, has_fixed_length = False, True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(
            type(inner := config.options.mixer_width) is int and 1 <= inner <= 2**20,
            f"model.options.mixer_width must be a whole number from 1 to {2**20}, not {inner!r}.",
        )
        positions = config.registers + config.context
        self.mixer_norm, self.mixer_post_norm = layer_norms(config, positions)
        self.mixer = FeedForward(config, rngs, positions, inner)
        self.ffn_norm, self.ffn_post_norm = layer_norms(config, config.width)
        self.ffn = feed_forward(config, rngs)
        self.norms_sum = config.norms_sum

    def __call__(self, x: Hidden, context: Context, cache: Any) -> tuple[Hidden, Any]:
        mixer_scales, ffn_scales = context.scales
        first = Residual(self.mixer_norm, self.mixer_post_norm, self.norms_sum, mixer_scales)
        second = Residual(self.ffn_norm, self.ffn_post_norm, self.norms_sum, ffn_scales)
        across = x.swapaxes(1, 2)
        x = first.add(across, self.mixer(first.read(across))).swapaxes(1, 2)
        y = second.read(x)
        update = self.ffn(y, context) if isinstance(self.ffn, Experts) else self.ffn(y)
        return second.add(x, update), cache
