"""What a config key can add to any cell. The families have the mechanisms themselves.

A mechanism has no state: its weights become attributes of the cell that holds it.
"""

import functools
import math
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from loopjax.layers.linear import Hidden
from loopjax.layers.parameters import Parameters
from loopjax.layers.scope import Scales
from loopjax.recurrence.loop import Tick
from loopjax.recurrence.plan import Plan

# A cell, with the attributes that its mechanisms gave it. Its config and its step hold mechanisms
# too, so their classes cannot be imported here.
Holder: TypeAlias = Any
Config: TypeAlias = Any
Step: TypeAlias = Any
# The number whose softplus is 1.
UNIT_SOFTPLUS = math.log(math.e - 1)
Weights = dict[str, nnx.Module | nnx.Variable]


class Mechanism:
    # For messages, such as "the step scales (model.step_scale)".
    description: ClassVar[str]
    # Whether it computes something else in each iteration.
    counts_iterations: ClassVar[bool] = False
    # What it has only for the trained loops, if the model then cannot run more.
    depth_limit: ClassVar[str | None] = None
    # Whether a plain transformer can compute the same logits, given its `scales`.
    unrolls: ClassVar[bool] = False
    # Whether it makes a looped block's updates small enough, so that its first weights need not be.
    sizes_updates: ClassVar[bool] = False
    # The `model.` keys that may be set as it joins a trained model, besides its own switch.
    joins_with: ClassVar[tuple[str, ...]] = ()
    # Its keys whose values only choose first weights.
    init_keys: ClassVar[tuple[str, ...]] = ()

    def check(self, config: Config) -> None:
        """Raises UserError if it cannot join this model."""

    def reads_schedule(self, config: Config) -> bool:
        return False

    def weights(self, config: Config, rngs: nnx.Rngs) -> Weights:
        """Those of one loop."""
        return {}

    def shared_weights(self, config: Config, rngs: nnx.Rngs) -> Weights:
        """Those of all loops, which become attributes of the model."""
        return {}

    def join_block(self, block: nnx.Module, config: Config, rngs: nnx.Rngs) -> None:
        """Gives a looped block any weights that it lacks."""

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        """Changes a trained model's weights, `every`, so that its `fresh` ones change nothing.

        A model that `has_looped` needs its state from the iteration before. In another, the first
        iteration is the trained one.
        """

    def prepare(self, cell: Holder, plan: Plan) -> None:
        """As `Cell.prepare`."""

    def before_blocks(self, cell: Holder, x: Hidden, step: Step) -> Hidden:
        return x

    def scales(self, cell: Holder, block: Any, tick: Tick) -> tuple[Scales, Scales] | None:
        """Those of the block's two layers."""
        return None


class Injection(Mechanism):
    """Brings the loop's input into each iteration. The state then starts at zero, or from noise."""

    description = "the injection of the loop's input (model.injection)"
    joins_with: ClassVar[tuple[str, ...]] = ("state_std",)

    def start(self, cell: Holder, source: Hidden, keys: PRNGKeyArray | None) -> Hidden:
        if keys is None or not cell.config.state_std:
            return jnp.zeros_like(source)
        draw = functools.partial(jax.random.truncated_normal, lower=-3, upper=3)
        return cell.config.state_std * jax.vmap(lambda key: draw(key, shape=source.shape[1:]))(keys)

    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        raise NotImplementedError


class Gate(Mechanism):
    """Gives each position's logit of stopping."""

    description = "the exit gate (model.gate)"
    unrolls = True  # Only a readout reads it.
    # Whether the loop ends in the sum of its states, weighted by the gate, and not in the last.
    mixes_states: ClassVar[bool] = False

    def flops(self, config: Config) -> int:
        """For one position."""
        return 2 * config.width

    def __call__(
        self, cell: Holder, x: Hidden, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        raise NotImplementedError
