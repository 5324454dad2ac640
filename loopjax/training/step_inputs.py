"""What a training step is given, and how that is divided into micro-batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, UInt32

from loopjax.config.run import RunConfig
from loopjax.layers.parameters import STEP_STREAM
from loopjax.model.spec import Batch, RunSpec, Span, Training
from loopjax.recurrence.plan import Count, Plan
from loopjax.training.backward import backward_of
from loopjax.training.depth import Drawn, draw_depths


class Rows(NamedTuple):
    """What has a row for each example, and so is shared out over devices and micro-batches."""

    data: Batch
    # A key for each example makes noise independent of the mesh and of the micro-batches.
    keys: UInt32[Array, "batch 2"]
    numbers: Int[Array, " batch"]
    # If rows have depths of their own, the iteration at which each starts.
    span: Span | None
    carry: PyTree = None


class Shared(NamedTuple):
    """What all examples of a step have in common."""

    data: Batch
    plan: Plan
    key: PRNGKeyArray
    step: Int[Array, ""]


def step_keys(seed: Count, step: Count) -> PRNGKeyArray:
    """A step's three keys: for its depth, for its rows, and for its objective."""
    stream = jax.random.fold_in(jax.random.key(seed), STEP_STREAM)
    return jax.random.split(jax.random.fold_in(stream, step), 3)


def draw_inputs(
    config: RunConfig, loops: int, step: Int[Array, ""], batch: Batch, seed: Int[Array, ""]
) -> tuple[Rows, Shared, Drawn]:
    """What has a row for each example, what does not, and the depths drawn around `loops`."""
    plan_key, rows_key, shared_key = step_keys(seed, step)
    size = config.train.batch_size
    drawn = draw_depths(config.depth, loops, plan_key, size, batch.get("loops"), step)
    by_row = {name: value for name, value in batch.items() if value.ndim}
    scalars = {name: value for name, value in batch.items() if not value.ndim}
    keys = jax.random.key_data(jax.random.split(rows_key, size))
    span = None if drawn.waits is None else Span(first=drawn.waits[:, None] + 1)
    rows = Rows(by_row, keys, jnp.arange(size), span)
    return rows, Shared(scalars, drawn.plan, shared_key, step), drawn


def batch_and_spec(config: RunConfig, rows: Rows, shared: Shared) -> tuple[Batch, RunSpec]:
    train, is_text = config.train, config.task.kind == "text" and not config.data.answers
    training = Training(shared.step / train.steps, rows.numbers, train.batch_size, is_text)
    keys = jax.random.wrap_key_data(rows.keys)
    plan = replace(shared.plan, backward=backward_of(config, shared.plan, rows.data))
    spec = RunSpec(plan, rows.span, keys=keys, training=training, causal_routing=False)
    return {**rows.data, **shared.data}, spec


def in_micro_batches(
    function: Callable[[Rows], tuple[PyTree, PyTree]], examples: Rows, count: int
) -> tuple[PyTree, PyTree]:
    """The sum of its first results, and its second ones, which have a row for each example."""

    def accumulate(total: PyTree, rows: Rows) -> tuple[PyTree, PyTree]:
        sums, by_row = function(rows)
        return jax.tree.map(jnp.add, total, sums), by_row

    # Taking every count-th row leaves each device's rows on that device.
    parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), examples)
    shapes, _ = jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts))
    total, by_row = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, shapes), parts)
    return total, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), by_row)
