"""One iteration as a pure function, which every form of the loop runs, and a dry run of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from loopjax.errors import require
from loopjax.layers.block import is_shipped
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.scope import Records
from loopjax.layers.variables import working_copy
from loopjax.model.cache import LoopCache
from loopjax.model.cell import Cell
from loopjax.model.iteration import Iteration
from loopjax.model.layer_kinds import Layer, layer_of
from loopjax.model.mechanism import Mechanism
from loopjax.recurrence.loop import Tick


def iterate(
    model: Any,
    cell: Cell,
    state: PyTree,
    source: Hidden,
    context: Context,
    cache: LoopCache,
    tick: Tick,
    draws_as: int | None = None,
) -> tuple[PyTree, LoopCache, Records]:
    """Its random numbers are its own, unless it `draws_as` the iteration of another number."""
    scope = context.scope.inner(draws_as or tick.iteration)
    step = Iteration(model, cell, source, tick, dataclasses.replace(context, scope=scope), cache)
    return _advance(state, step), step.cache, scope.records


def _advance(state: PyTree, step: Iteration) -> PyTree:
    """With a clear refusal of a state that no loop could carry."""
    cell, rows = step.cell, step.source.shape[:2]
    if callable(cell.config.cell):
        with working_copy(cell, step.context.scope) as own:
            new = own(state, step)
        _require_blocks_applied(step)
        if cell.config.applies_to == "all":
            new = _with_what_run_blocks_adds(new, step)
    else:
        new = cell(state, step)
    before, after = (jax.tree.map(jnp.shape, each) for each in (state, new))
    require(
        before == after and all(x.shape[:2] == rows for x in jax.tree.leaves(state)),
        f"{type(cell).__name__} turned a state of shapes {before} into {after}. Make sure "
        "that the cell returns the shapes that `start` made, and that every array of the "
        f"state has the batch and the length, {rows}, as its first two axes.",
    )
    return jax.tree.map(lambda x, like: x.astype(like.dtype), new, state)


def _require_blocks_applied(step: Iteration) -> None:
    """A block has a scope of its own, so attention in the cell's has gone round `step.apply`."""
    config = step.cell.config
    scales = any(type(each).scales is not Mechanism.scales for each in config.mechanisms)
    adds_to_blocks = config.applies_to == "all" and (scales or config.lora_rank)
    require(
        not (step.context.scope.has_attended and (step.given.layers is not None or adds_to_blocks)),
        f"{type(step.cell).__name__} calls a block or attention directly. A direct call bypasses "
        "the cache, step scales, modulation and adapters. Call step.apply(block, x) or "
        "self.run_blocks instead.",
    )


def _with_what_run_blocks_adds(state: PyTree, step: Iteration) -> PyTree:
    """For a cell that applies its blocks one by one."""
    name = type(step.cell).__name__
    for mechanism in step.cell.config.mechanisms:
        require(
            step.has_opened or type(mechanism).before_blocks is Mechanism.before_blocks,
            f"{name} never calls self.run_blocks, so {mechanism.description} would have no "
            "effect. Run the blocks with self.run_blocks, which also takes a list of one "
            "block.",
        )
    if not (step.owes_norm or (step.cell.config.loop_norm and not step.has_opened)):
        return state
    leaves = jax.tree.leaves(state)
    read = leaves[0] if len(leaves) == 1 else step.cell.read(state)
    require(
        any(leaf is read for leaf in leaves),
        f"model.loop_norm cannot tell which part of {name}'s state to normalise. It normalises the "
        "array that `read` returns, but this state has several arrays and `read` returns none of "
        "them. Make `read` return one of the state's arrays unchanged, or end the iteration with "
        "self.run_blocks.",
    )
    return jax.tree.map(lambda x: step.close(x) if x is read else x, state)


class CellTrace(NamedTuple):
    """What an iteration does, found by tracing it."""

    block_passes: int
    # Those of `loopjax.Block`, which are left out of `jaxpr`.
    shipped_passes: int
    # With shapes in place of arrays.
    records: Records
    jaxpr: Any
    # The block of each pass.
    layers: tuple[Layer, ...]


def has_known_cost(block_type: Any) -> bool:
    """Whether a family's block has just the matmuls of `loopjax.Block`, and no records of its own.

    A subclass may have more, so it does not inherit that.
    """
    return vars(block_type).get("has_usual_matmuls", False)


class _Skipping(Iteration):
    """Tracing blocks is slow, and what the shipped one does is known."""

    only_traces, skipped = True, 0
    layers: tuple[Layer, ...] = ()

    def apply(self, block: Any, x: Hidden) -> Hidden:
        self.layers += (layer_of(block),)
        scope, is_known = self.context.scope, is_shipped(block) or has_known_cost(type(block))
        # Experts keep records, whose shapes only a trace can tell.
        if not is_known or scope.wanted or (self.model.config.experts and scope.rows):
            return super().apply(block, x)
        self.written.append(None)
        self.skipped += 1
        self.owes_norm = self.model.config.loop_norm
        return x


def trace_cell(
    model: Any, cell: Cell, state: PyTree, source: Hidden, context: Context
) -> CellTrace:
    steps = []

    def run(state: PyTree) -> tuple[PyTree, Records]:
        first = Tick(jnp.int32(1), jnp.zeros(()), jnp.ones(()), None)
        told = dataclasses.replace(context, scope=context.scope.inner(first.iteration))
        steps.append(_Skipping(model, cell, source, first, told, LoopCache()))
        return _advance(state, steps[0]), told.scope.records

    jaxpr, (_, records) = jax.make_jaxpr(run, return_shape=True)(state)
    return CellTrace(len(steps[0].written), steps[0].skipped, records, jaxpr, steps[0].layers)
