"""LOOM: the input is mixed in less and less, and attention writes running means of its updates."""

import fnmatch
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from loopjax.errors import require
from loopjax.layers.block import Block
from loopjax.layers.context import Context
from loopjax.layers.experts import Experts
from loopjax.layers.linear import Hidden
from loopjax.layers.norms import stream_norm
from loopjax.layers.parameters import Parameters
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.model.mechanism import Mechanism

# In a running mean, each value has this share of the next one's weight.
DECAY = 0.5


class LoopRouters(Mechanism):
    description = "the router of each iteration (model.loop_routers)"
    counts_iterations, unrolls, depth_limit = True, True, "routers"

    def join_block(self, block: nnx.Module, config: ModelConfig, rngs: nnx.Rngs) -> None:
        """They start alike. The authors found that a deep loop of random ones collapses."""
        for layer in [x for _, x in nnx.iter_modules(block) if isinstance(x, Experts)]:
            copies = jax.tree.map(lambda x: jnp.stack([x] * config.loops), layer.router)
            layer.router, layer.routers = None, nnx.data(copies)

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        for name in fnmatch.filter(fresh, "*.routers.kernel"):
            trained = every.pop(name.removesuffix("routers.kernel") + "router.kernel")
            every[name] = jnp.broadcast_to(trained, fresh[name].shape)


class Streams(NamedTuple):
    x: Hidden
    # The running mean of attention's updates in this iteration, and that of it in all iterations.
    recent: Hidden
    lasting: Hidden


def _with_value(mean: Hidden, value: Hidden, count: Int[Array, ""] | int) -> Hidden:
    """The running mean after its value number `count`, from 1."""
    share = (1 - DECAY) / (1 - DECAY**count)
    return (mean + share * (value - mean)).astype(mean.dtype)


class LoomBlock(Block):
    """Its feed-forward layer's output is normalised. Only LOOM's cell hands it running means."""

    has_usual_matmuls = True
    # Its place in the loop, from 1.
    number = 0

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        require(
            config.norm_placement == "pre", "model.block='loom' needs model.norm_placement='pre'."
        )
        self.ffn_post_norm, self.layers = nnx.data(stream_norm(config)), config.blocks

    def __call__(self, x: Any, context: Context, cache: Any) -> tuple[Any, Any]:
        if not isinstance(x, Streams):
            return super().__call__(x, context, cache)
        residual = self._attention_residual(context)
        update, cache = self._attention_update(residual.read(x.x), context, cache)
        recent = _with_value(x.recent, update, self.number)
        lasting = _with_value(x.lasting, recent, context.slot * self.layers + self.number)
        stream = self._through_ffn(residual.add(x.x, recent + lasting), context)
        return Streams(stream, recent, lasting), cache


class Loom(Cell):
    """Iteration t starts with `input_share` / (t sqrt(blocks)) of the loop's input mixed in."""

    default_options: ClassVar = {"input_share": 0.5}

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        require(
            all(isinstance(block, LoomBlock) for block in self.blocks),
            "model.cell='loom' needs model.block='loom'.",
        )
        for number, block in enumerate(self.blocks, start=1):
            block.number = number

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> tuple[Hidden, Hidden]:
        return source, jnp.zeros_like(source)

    def __call__(self, state: tuple[Hidden, Hidden], step: Iteration) -> tuple[Hidden, Hidden]:
        x, lasting = state
        share = self.config.options.input_share / (step.number * math.sqrt(len(self.blocks)))
        x = step.open(x + share * (step.source - x))  # At first the two are the same.
        streams: Any = Streams(x, jnp.zeros_like(x), lasting)
        for block in self.blocks:
            streams = step.apply(block, streams)
        return step.close(streams.x), streams.lasting

    def read(self, state: tuple[Hidden, Hidden]) -> Hidden:
        return state[0]


CELLS, BLOCKS = {"loom": Loom}, {"loom": LoomBlock}
MECHANISMS = {"loop_routers": LoopRouters()}
EXAMPLES = {
    "loom": {
        "cell": "loom",
        "block": "loom",
        "experts": 4,
        "shared_experts": 1,
        "router": "sigmoid",
        "balance_rate": 2e-3,
        "loop_routers": True,
    }
}
