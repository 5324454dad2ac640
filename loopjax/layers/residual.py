"""How a block's layers read the residual stream and write to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from loopjax.backend import as_matrix, platform
from loopjax.layers.linear import Hidden
from loopjax.layers.norms import Norm, NormKeys, stream_norm
from loopjax.layers.scope import Scales


class Residual(NamedTuple):
    norm: Norm | None
    post_norm: Norm | None
    norms_sum: bool
    scales: Scales

    def read(self, x: Hidden) -> Hidden:
        if self.norm is None:
            return x
        return _times(self.scales.input, self.norm(as_matrix(x)), x.shape).reshape(x.shape)

    def add(self, x: Hidden, update: Hidden) -> Hidden:
        stream, update = as_matrix(x), as_matrix(update)
        if self.post_norm is None:
            stream += _times(self.scales.update, update, x.shape)
        elif self.norms_sum:
            stream += _times(self.scales.update, update, x.shape)
            stream = self.post_norm(stream, replaces_stream=True)
        else:
            stream += _times(self.scales.update, self.post_norm(update), x.shape)
        return stream.astype(x.dtype).reshape(x.shape)


def layer_norms(config: NormKeys, width: int) -> tuple[Norm | None, Norm | None]:
    """The norm before a layer and the one after it, where the config has them."""
    placement = config.norm_placement
    before = None if placement == "post" else stream_norm(config, width)
    return before, None if placement == "pre" else stream_norm(config, width)


def _times(factor: Array | float, matrix: Array, shape: tuple[int, ...]) -> Array:
    """A factor for each row of the batch needs the axes that `as_matrix` joined."""
    if jnp.ndim(factor) < 2:
        return factor * matrix
    if platform() == "gpu":
        # To sum this factor's gradient, the compiler would lay out the whole stream transposed.
        # The layout that it wants cannot pass through a vector.
        factor = jax.lax.optimization_barrier(jnp.ravel(factor)).reshape(jnp.shape(factor))
    return as_matrix(factor * matrix.reshape(shape))
