"""What a cell is given for one iteration, and the way by which its cache and its records leave."""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from loopjax.backend import compute_dtype, within_shards
from loopjax.errors import require
from loopjax.layers.block import apply_block, holds_shipped_block
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.lora import at_iteration
from loopjax.layers.scope import Scales
from loopjax.model.cache import LoopCache
from loopjax.model.layer_kinds import for_block
from loopjax.recurrence.loop import Tick


class Iteration:
    """The `step` that a cell is called with. The model makes it.

    It records what the cell does, so use it in plain Python, and not inside a scan of your own.

    Args:
        model: The whole model, for weights that its loops share.
        cell: The cell that it is for.
        source: What entered the loop, as [batch, length, width].
        tick: Where the plan stands.
        context: What blocks are told, such as `positions`.
        cache: A layer of keys and values for each block that the cell will run.
    """

    # Whether it only finds out what the cell does.
    only_traces = False

    def __init__(
        self, model: Any, cell: Any, source: Hidden, tick: Tick, context: Context, cache: LoopCache
    ) -> None:
        self.model, self.cell, self.source, self._tick = model, cell, source, tick
        self.context = dataclasses.replace(context, iteration=tick.iteration)
        if model.config.cache_sharing == "first":
            running = jnp.ones(source.shape[:2], bool) if context.writes is None else context.writes
            writes = running & (tick.iteration == 1)
            self.context = dataclasses.replace(self.context, writes=writes, continues=True)
        # The cache as it was given, and the layers that have been written since.
        self.given, self.written = cache, list[Any]()
        self.is_open = self.has_opened = self.owes_norm = False

    @property
    def number(self) -> Int[Array, ""]:
        """Which iteration this is, from 1."""
        return self._tick.iteration

    @property
    def tick(self) -> Tick:
        """Its `time` and `step_size` depend on the length of the whole run."""
        require(
            self.model.config.reads_schedule,
            "A cell that reads step.tick depends on the total number of loops. Declare that with "
            "`reads_schedule = True` in its class, or read step.number.",
        )
        return self._tick

    def report(self, name: str, value: ArrayLike) -> None:
        """Records a value for the training log. One named `loss` is added to the training loss.

        Values of one name are summed over the blocks of an iteration. Training logs the mean of
        that sum over iterations and positions.

        Args:
            name: Its key in a call's `side`. It is logged as `cell/NAME`.
            value: An array of any shape.
        """
        self.context.report(name, value)

    def apply(self, block: Callable, x: Hidden) -> Hidden:
        """Runs one block. Each call has a layer of the cache to itself.

        Args:
            block: A `loopjax.Block`, or a module with its signature.
            x: Its input, as [batch, length, width].
        """
        config, scales = self.model.config, None
        adapts_own_code = config.lora_rank and callable(config.block) and config.applies_to == "all"
        require(
            isinstance(block, nnx.Module) or not adapts_own_code,
            "step.apply was given a function, so it cannot find your block's LoRA adapters. Give "
            "step.apply the block itself.",
        )
        if config.applies_to == "all" or (self.has_opened and holds_shipped_block(block)):
            scales = block_scales(self.cell, block, self._tick)
        layer = self.given.layers[len(self.written)] if self.given.layers else None
        context = for_block(config, self.context, block)
        if config.lora_loops:
            block = at_iteration(block, self.number)
        if config.narrow_stream:  # The iteration's last state is widened again.
            x = jax.tree.map(lambda x: x.astype(compute_dtype(config.dtype)), x)
        remat = jax.checkpoint if config.remat == "block" else None
        x, layer = apply_block(block, x, context, layer, remat, scales)
        self.written.append(layer)
        self.owes_norm = config.loop_norm
        return x

    def remember(
        self, name: str, value: ArrayLike, where: Bool[Array, "batch length"]
    ) -> Shaped[Array, "batch capacity"] | None:
        """Stores a number for each token in the cache, and gives those of all the cache's tokens.

        In a pass that has no cache, it gives None.

        Args:
            name: One of the cell's `remembered`.
            value: One for all tokens, or one for each.
            where: The tokens whose number is stored.
        """
        if not (held := self.given.remembered):
            return None
        old, rows = held[name], self.context.rows
        places = jnp.where(where, self.context.places, old.shape[1])

        def put(old: Array, rows: Array, places: Array, values: ArrayLike) -> Array:
            return old.at[rows[:, None], places].set(values, mode="drop")

        if rows is None:
            new = put(old, jnp.arange(len(old)), places, value)
        else:
            new = within_shards(put, old, rows, places, jnp.broadcast_to(value, places.shape))
        self.given = self.given._replace(remembered=held | {name: new})
        return new if rows is None else within_shards(operator.getitem, new, rows)

    def open(self, x: Hidden) -> Hidden:
        self.is_open = self.has_opened = True
        for mechanism in self.model.config.mechanisms:
            x = mechanism.before_blocks(self.cell, x, self)
        return x

    def close(self, x: Hidden) -> Hidden:
        self.is_open = self.owes_norm = False
        return self.model.final_norm(x) if self.model.config.loop_norm else x

    @property
    def cache(self) -> LoopCache:
        if self.given.layers is None:
            return self.given
        return self.given._replace(layers=(*self.written, *self.given.layers[len(self.written) :]))

    def narrowed(self, source: Hidden, context: Context) -> "Iteration":
        # The same iteration for some of its tokens, with records of its own.
        part = copy.copy(self)
        scope = context.scope.inner()
        scope.rows = scope.rows and source.shape[:2]
        part.source, part.written = source, []
        part.context = dataclasses.replace(context, scope=scope)
        return part


def block_scales(cell: Any, block: Any, tick: Tick) -> tuple[Scales, Scales] | None:
    """What the cell's mechanisms make of each of a block's two layers, if any scales them."""
    product = None
    for mechanism in cell.config.mechanisms:
        if scales := mechanism.scales(cell, block, tick):
            product = jax.tree.map(lambda a, b: a * b, product, scales) if product else scales
    return product
