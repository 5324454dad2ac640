"""Parcae (arXiv 2604.12946): the state decays between iterations, so it cannot blow up."""

import fnmatch
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.norms import stream_norm
from loopjax.layers.parameters import Parameters
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.model.mechanism import UNIT_SOFTPLUS, Holder, Injection, Weights

FIRST_DECAY = math.sqrt(0.2)
ORTHOGONAL_EPS = 1e-6


def _identity(config: ModelConfig, rngs: nnx.Rngs) -> Linear:
    layer = Linear(config, config.width, config.width, rngs)
    layer.kernel[...] = jnp.eye(config.width)
    return layer


class Decay(Injection):
    """A step of dh/dt = -A h + B e, with a learned rate A and step size for each channel."""

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        return {
            "log_rate": nnx.Param(jnp.zeros(config.width)),
            # Its softplus is the step size.
            "step_bias": nnx.Param(jnp.full(config.width, math.log(1 / FIRST_DECAY - 1), float)),
            "source_map": _identity(config, rngs),
        }

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        """A whole step of the loop's input, and nearly all of the state or nearly none."""
        for name in fnmatch.filter(fresh, "groups.*.step_bias"):
            rate = name.replace("step_bias", "log_rate")
            every[name] = jnp.full_like(fresh[name], UNIT_SOFTPLUS)
            every[rate] = jnp.full_like(fresh[rate], -6.0 if has_looped else 3.0)

    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        kept, injected = self._parts(cell, state, source)
        return kept + injected

    def _parts(self, cell: Holder, state: Hidden, source: Hidden) -> tuple[Hidden, Hidden]:
        size = jax.nn.softplus(cell.step_bias[...].astype(jnp.float32))
        decay = jnp.exp(-size * jnp.exp(cell.log_rate[...].astype(jnp.float32)))
        return decay * state, size * cell.source_map(source)


class Orthogonal(Decay):
    """The state first loses its part along what is injected, which so never piles up.

    It is the variant of arXiv 2610.06833.
    """

    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        kept, injected = self._parts(cell, state, source)
        overlap = (kept * injected).sum(-1, keepdims=True)
        along = overlap / (jnp.square(injected).sum(-1, keepdims=True) + ORTHOGONAL_EPS)
        return kept - along * injected + injected


DECAY = Decay()


class Parcae(Cell):
    """The loop's input is normed, and the coda reads the state through a matrix."""

    default_options: ClassVar = {"source_norm": True}
    own_injection = DECAY

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.source_norm = stream_norm(config) if config.options.source_norm else None
        self.state_map = _identity(config, rngs)

    def __call__(self, state: Hidden, step: Iteration) -> Hidden:
        source = step.source if self.source_norm is None else self.source_norm(step.source)
        return self.run_blocks(DECAY(self, state, source), step)

    def read(self, state: Hidden) -> Hidden:
        return self.state_map(state).astype(jnp.float32)


CELLS = {"parcae": Parcae}
INJECTIONS = {"decay": DECAY, "orthogonal": Orthogonal()}
EXAMPLES = {name: {"injection": name} for name in INJECTIONS}
