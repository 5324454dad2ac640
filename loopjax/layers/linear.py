"""Linear maps. Weights are cast where they are used."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.layers.matmul import matmul
from loopjax.layers.parameters import Axes, Role
from loopjax.layers.remat import kept
from loopjax.model.config import ModelConfig

Hidden = Float[Array, "batch length width"]


def normal(
    rngs: nnx.Rngs,
    shape: tuple[int, ...],
    std: float,
    axes: Axes | None = None,
    role: Role | None = None,
) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=axes, role=role)


class Linear(nnx.Module):
    # A low-rank adapter, which `add_adapters` may give it.
    lora_a: nnx.Param | None = None
    lora_b: nnx.Param | None = None

    def __init__(
        self,
        config: ModelConfig,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = False,
        scale: float = 1.0,
        axes: Axes | None = None,
        role: Role = "matrix",
    ) -> None:
        std = inputs**-0.5 if config.init_std is None else config.init_std
        self.kernel = normal(rngs, (inputs, outputs), scale * std, axes, role)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.dtype = config.dtype

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y = matmul("...i,io->...o", x, self.kernel[...], self.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = matmul("...i,ir->...r", x, self.lora_a[...], self.dtype)
            y += matmul("...r,ro->...o", kept(narrow), self.lora_b[...], self.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def residual_scale(config: ModelConfig) -> float:
    """Shrinks the first weights that write to the stream, by how many writes a pass makes."""
    if config.residual_init == "zero":
        return 0.0
    if config.norm_placement == "post":  # The stream cannot grow.
        return 1.0
    each_once = config.loop_norm or config.residual_init == "blocks"
    return (2 * config.block_passes(1 if each_once else config.loops)) ** -0.5
