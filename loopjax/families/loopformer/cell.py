"""LoopFormer: embeddings of time and step size tell each block where it is in its run."""

import fnmatch
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.errors import UserError, require
from loopjax.layers.block import Block
from loopjax.layers.linear import Linear
from loopjax.layers.parameters import Parameters, parts_by_name
from loopjax.layers.scope import Scales
from loopjax.model.config import ModelConfig
from loopjax.model.mechanism import Holder, Mechanism, Weights
from loopjax.recurrence.loop import Tick, ticks_of
from loopjax.recurrence.plan import Plan

# The layers that read each of a block's norms.
READERS = {
    "attention_norm": ("attention.query", "attention.key", "attention.value"),
    "ffn_norm": ("ffn.up", "ffn.gate"),
}
FREQUENCIES = 128


class ScalarEmbedding(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.first = Linear(config, 2 * FREQUENCIES, config.width, rngs, bias=True)
        self.second = Linear(config, config.width, config.width, rngs, bias=True)
        self.scale = config.modulation_scale

    def __call__(self, value: Float[Array, "*loops"]) -> Float[Array, "*loops width"]:
        angles = self.scale * value[..., None] * 10000.0 ** -(jnp.arange(FREQUENCIES) / FREQUENCIES)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        return self.second(jax.nn.silu(self.first(waves))).astype(jnp.float32)


class Modulation(Linear):
    """From an iteration's condition to a gate and a gain for each of a block's two layers."""

    # Its output at each iteration, in a copy that serves one plan.
    planned: Float[Array, "loops *rows signals"] | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        scale = float(config.modulation_init == "normal")
        super().__init__(config, config.width, 4 * config.width, rngs, bias=True, scale=scale)

    def signals(self, condition: Float[Array, "*rows width"]) -> Float[Array, "*rows signals"]:
        return self(jax.nn.silu(condition)).astype(jnp.float32)


class Modulated(Mechanism):
    description = "the modulation (model.modulation)"
    counts_iterations = unrolls = True
    joins_with, init_keys = ("modulation_scale",), ("modulation_init",)

    def check(self, config: ModelConfig) -> None:
        require(
            config.norm_placement != "post" and config.attends,
            "model.modulation scales the norm before attention, and this block has none. Set it "
            "to 'none'.",
        )

    def reads_schedule(self, config: ModelConfig) -> bool:
        return config.modulation == "time_and_step"

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        weights: Weights = {"time_embedding": ScalarEmbedding(config, rngs)}
        if self.reads_schedule(config):
            weights["step_embedding"] = ScalarEmbedding(config, rngs)
        return weights

    def join_block(self, block: Any, config: ModelConfig, rngs: nnx.Rngs) -> None:
        shipped = next(iter(_parts(block, Block)), None)
        (shipped or block).modulation = Modulation(config, rngs)
        if shipped is not None:  # The modulation takes the place of its norms' weights.
            for name in READERS:
                norm = getattr(shipped, name)
                norm.gain = norm.bias = None

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        for name in fnmatch.filter(fresh, "groups.*.modulation.kernel"):
            _take_over_norms(every, name.removesuffix(".modulation.kernel"))

    def prepare(self, cell: Holder, plan: Plan) -> None:
        """Modulation has 30% of a block's weights, which the loop then need not read."""
        conditions = self._condition(cell, ticks_of(plan))
        for modulation in _parts(cell, Modulation):
            modulation.planned = nnx.data(modulation.signals(conditions))

    def scales(self, cell: Holder, block: Any, tick: Tick) -> tuple[Scales, Scales]:
        if not (found := _parts(block, Modulation)):
            raise UserError(
                f"The cell runs a {type(block).__name__} that lacks the weights that "
                "model.modulation needs. Make that block with loopjax.Block or with model.block, "
                "or let the cell run its own `blocks`."
            )
        if found[0].planned is None:
            signals = found[0].signals(self._condition(cell, tick))
        else:
            signals = found[0].planned[tick.iteration - 1]
        attention_gate, ffn_gate, attention_gain, ffn_gain = jnp.split(signals, 4, axis=-1)
        return Scales(1 + attention_gain, attention_gate), Scales(1 + ffn_gain, ffn_gate)

    def _condition(self, cell: Holder, tick: Tick) -> Float[Array, "*rows width"]:
        if self.reads_schedule(cell.config):
            return cell.time_embedding(tick.time) + cell.step_embedding(tick.step_size)
        return cell.time_embedding(jnp.asarray(tick.iteration - 1.0))


def _parts(module: Any, kind: type) -> list[Any]:
    return list(parts_by_name(module, kind).values())


def _take_over_norms(every: Parameters, block: str) -> None:
    """A modulated block's norms have no weights, so theirs move to the layers around them."""
    ones = jnp.ones(len(every[f"{block}.modulation.kernel"]))
    gains = [every.pop(f"{block}.{norm}.gain", ones) - 1 for norm in READERS]
    every[f"{block}.modulation.kernel"] *= 0
    every[f"{block}.modulation.bias"] = jnp.concatenate([ones, ones, *gains])
    for norm, readers in READERS.items():
        if (shift := every.pop(f"{block}.{norm}.bias", None)) is None:
            continue
        for layer in (f"{block}.{reader}" for reader in readers):
            if (kernel := every.get(f"{layer}.kernel")) is not None:
                require(
                    f"{layer}.bias" in every,
                    "Modulation cannot be added to this model. Each norm's bias would have to "
                    "move into the bias of the linear layers after it, and those layers have no "
                    "bias. Leave out model.modulation.",
                )
                every[f"{layer}.bias"] += jnp.matmul(shift, kernel, precision="highest")


MECHANISMS = {"modulation": Modulated()}
EXAMPLES = {"by_iteration": {"modulation": "iteration"}}
