"""What a config's cell costs, found by tracing it, so that its author need declare nothing."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.layers.cache import empty_layers
from loopjax.model.cache import Cache, empty_loop_cache
from loopjax.model.config import ModelConfig
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.layer_kinds import (
    Layer,
    coda_windows,
    loop_windows,
    number_layers,
    prelude_windows,
)
from loopjax.model.step import trace_cell
from loopjax.model.transformer import LoopedTransformer


class Cost(NamedTuple):
    """Of one iteration of one loop."""

    block_passes: int
    shipped_passes: int
    # For one position, apart from the shipped blocks.
    flops: float
    # For one position, of reading the last state.
    read_flops: float
    # Whether it uses the loop's input, which otherwise enters only as the first state.
    reads_source: bool
    # The block of each pass, by its place among the cell's.
    layers: tuple[Layer, ...]


def iteration_cost(config: ModelConfig, length: int | None = None) -> Cost:
    """As if no layer had a window."""
    if config.has_fixed_length:
        length = config.context
    elif not (config.cell or config.block):  # What is traced of it is the same at any length.
        length = 1
    alone = config.changed(prelude=0, groups=1, coda=0, value_tables=False, attention="xla")
    alone = alone.changed(vocab_size=config.vocab_size or 1, windows=())
    return _cost(alone, length or config.context)


@functools.lru_cache(256)
def _cost(config: ModelConfig, length: int) -> Cost:
    found, reads, positions = [], [], config.registers + length
    reads_source = []

    def trace() -> None:
        model = LoopedTransformer(config, nnx.Rngs(0))
        number_layers(model)
        for rows in (1, 2):
            [cell], source = model.groups, jnp.zeros((rows, positions, config.width))
            context = model.context({"inputs": source[:, :length]})
            context.scope.rows = None  # Nothing is kept of what it reports.
            state = cell.start(source, None)
            found.append(trace_cell(model, cell, state, source, context))
        reads.append(count_flops(jax.make_jaxpr(cell.read)(state)) / (rows * positions))
        reads_source.append(any(value is source for value in found[-1].jaxpr.consts))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(trace)
    one, two = found
    # The difference leaves out what is computed once for the whole batch.
    flops = (count_flops(two.jaxpr) - count_flops(one.jaxpr)) / positions
    return Cost(one.block_passes, one.shipped_passes, flops, reads[0], reads_source[0], one.layers)


def empty_cache(
    config: ModelConfig,
    batch: int,
    capacity: int,
    loops: int,
    reads_logits: bool = False,
    ahead: int = 0,
) -> Cache:
    """If a readout `reads_logits`, the coda runs after every iteration, and has a slot for each.

    A layer with a window keeps that many tokens, and so many more that lie `ahead` of a query.
    """
    passes = iteration_cost(config).layers if config.cell else range(config.blocks)
    coda, sizes = coda_windows(config), (batch, capacity, ahead)
    readout = coda if reads_logits else None
    groups = (loop_windows(config, group, passes) for group in range(config.groups))
    return Cache(
        empty_layers(config, prelude_windows(config), 1, *sizes),
        tuple(empty_loop_cache(config, windows, readout, loops, *sizes) for windows in groups),
        empty_layers(config, coda, 1, *sizes),
    )
