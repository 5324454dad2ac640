"""What a config's cell costs, found by tracing it, so that its author need declare nothing."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.layers.cache import Cache, empty_layers, empty_loop_layers, loop_slots
from loopjax.model.cell import rehearse
from loopjax.model.config import ModelConfig
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.transformer import LoopedTransformer


class Profile(NamedTuple):
    """Of one iteration of one loop."""

    block_passes: int
    shipped_passes: int
    # For one position, apart from the shipped blocks.
    flops: float
    side: tuple[str, ...]


def profile(config: ModelConfig, length: int | None = None) -> Profile:
    alone = {"prelude": 0, "groups": 1, "coda": 0, "vocab_size": config.vocab_size or 1}
    alone["value_tables"] = False
    length = (length or config.context) if config.cell or config.block else 1
    length = config.context if config.block == "mixer" else length
    return _profile(dataclasses.replace(config, **alone, attention="xla"), length)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _profile(config: ModelConfig, length: int) -> Profile:
    found, positions = [], config.registers + length

    def trace() -> None:
        model = LoopedTransformer(config, nnx.Rngs(0))
        for rows in (1, 2):
            [cell], source = model.groups, jnp.zeros((rows, positions, config.width))
            context = model.context({"inputs": source[:, :length]})
            found.append(rehearse(model, cell, cell.start(source, None), source, context))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(trace)
    one, two = found
    # The difference leaves out what is computed once for the whole batch.
    flops = (count_flops(two.jaxpr) - count_flops(one.jaxpr)) / positions
    return Profile(one.block_passes, one.shipped_passes, flops, one.side)


def empty_cache(
    config: ModelConfig, batch: int, capacity: int, loops: int, probes: bool = False
) -> Cache:
    layers = functools.partial(empty_layers, config, batch=batch, capacity=capacity)
    passes = profile(config).block_passes if config.cell else config.blocks
    sizes = passes, loop_slots(config, loops), batch, capacity
    groups = tuple(empty_loop_layers(config, *sizes) for _ in range(config.groups))
    probe = layers(config.coda, loops) if probes else None
    return Cache(layers(config.prelude, 1), groups, layers(config.coda, 1), probe)
