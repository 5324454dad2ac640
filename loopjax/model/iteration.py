"""What a cell is given for one iteration, and the way by which its caches and side values leave."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from loopjax.errors import require
from loopjax.layers.block import apply_block
from loopjax.layers.cache import StackCache
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.lora import at_iteration
from loopjax.recurrence.loop import Tick

# Two side values have a meaning to the library.
GATE_LOGIT, AUXILIARY_LOSS = "gate_logit", "loss"


class Iteration:
    """The `step` that a cell is called with. The model makes it.

    It records what the cell does, so use it in plain Python, and not inside a scan of your own.

    Args:
        model: The whole model, for weights that its loops share.
        source: What entered the loop, as [batch, length, width].
        tick: Where the plan stands.
        context: What blocks are told, such as `positions`.
        cache: A layer of keys and values for each block that the cell will run.
    """

    # Whether it only finds out what the cell does.
    rehearses = False

    def __init__(
        self, model: Any, source: Hidden, tick: Tick, context: Context, cache: StackCache
    ) -> None:
        self.model, self.source, self._tick, self.held = model, source, tick, cache
        self.context = dataclasses.replace(context, iteration=tick.iteration)
        if model.config.cache_sharing == "first":
            running = jnp.ones(source.shape[:2], bool) if context.writes is None else context.writes
            writes = running & (tick.iteration == 1)
            self.context = dataclasses.replace(self.context, writes=writes, continues=True)
        self.side: dict[str, Float[Array, "batch length"]] = {}
        self.layers: list = []

    @property
    def number(self) -> Int[Array, ""]:
        """Which iteration this is, from 1."""
        return self._tick.iteration

    @property
    def tick(self) -> Tick:
        """Its `time` and `step_size` depend on the length of the whole run."""
        require(
            self.model.config.reads_schedule,
            "A cell that reads step.tick computes something else under each budget. Say so with "
            "`reads_schedule = True` in its class, or read step.number.",
        )
        return self._tick

    def report(self, name: str, value: Float[ArrayLike, "*#batch_and_length"]) -> None:
        """Adds to a side value. Training logs its mean, and adds the one named `loss` to the loss.

        Args:
            name: Its key in `Output.side`. It is logged as `cell/NAME`.
            value: One number, or one for each row, or one for each position.
        """
        value, shape = jnp.asarray(value, jnp.float32), self.source.shape[:2]
        require(
            value.shape == shape[: value.ndim] and name != GATE_LOGIT,
            f"The side value '{name}' has shape {value.shape}. Give one number, or one for each "
            f"row or position of {shape}, and leave '{GATE_LOGIT}' to Cell.gate_logit.",
        )
        value = jnp.broadcast_to(value.reshape(value.shape + (1,) * (2 - value.ndim)), shape)
        self.side[name] = self.side[name] + value if name in self.side else value

    def apply(self, block: Callable, x: Hidden) -> Hidden:
        """Runs one block. Each call has a layer of the cache to itself.

        Args:
            block: A `loopjax.Block`, or a module with its signature.
            x: Its input, as [batch, length, width].
        """
        layer = self.held[len(self.layers)] if self.held else None
        remat = jax.checkpoint if self.model.config.remat == "block" else None
        if self.model.config.lora_loops:
            block = at_iteration(block, self.number)
        x, layer, side = apply_block(block, x, self.context, layer, remat)
        self.layers.append(layer)
        for name, value in side.items():
            self.report(name, value)
        return x

    @property
    def cache(self) -> StackCache:
        return None if self.held is None else (*self.layers, *self.held[len(self.layers) :])

    def narrowed(self, source: Hidden, context: Context) -> "Iteration":
        """The same iteration for some of its tokens, with records of its own."""
        part = copy.copy(self)
        part.source, part.context, part.side, part.layers = source, context, {}, []
        return part
