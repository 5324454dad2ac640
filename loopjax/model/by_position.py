"""A loop whose iterations share cache slots modulo a budget, which has no parallel form.

A token reads what earlier tokens wrote last, so each must finish its loop before the next starts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.scope import Records
from loopjax.model.cache import LoopCache, cache_of_whole_rows
from loopjax.model.output import Output
from loopjax.model.spec import RunSpec
from loopjax.model.step import trace_cell
from loopjax.recurrence.loop import Outcome


def by_position(
    run: Callable[..., Output],
    model: Any,
    index: int,
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    """`run` is one of the other forms of the loop, and is given one position at a time."""
    rows, length = source.shape[:2]
    held, decodes = cache, cache.layers is not None
    if not decodes:
        passes = trace_cell(model, model.groups[index], start.state, source, context).block_passes
        held = cache_of_whole_rows(model.config, passes, spec.plan.max_loops, rows, length, True)

    def one_position(held: LoopCache, inputs: PyTree) -> tuple[LoopCache, PyTree]:
        start, source, context = jax.tree.map(lambda x: x[:, None], inputs)
        scope = dataclasses.replace(context.scope, rows=context.scope.rows and source.shape[:2])
        output = run(
            model, index, spec, start, source, dataclasses.replace(context, scope=scope), held
        )
        of_rows = jax.tree.map(lambda x: x[:, 0], (output.state, output.exit_loops))
        return output.cache, (of_rows, output.in_loops)

    def swap(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

    inputs = start, source, context.by_token(rows, decodes)
    held, (of_rows, records) = jax.lax.scan(one_position, held, swap(inputs))
    state, depths = swap(of_rows)
    records = Records(
        {name: x.swapaxes(0, -1)[0] for name, x in records.by_position.items()},
        {name: x.mean(0) for name, x in records.whole.items()},
    )
    held = held if decodes else cache
    return Output.of(Outcome(state), cache=held, exit_loops=depths, in_loops=records)
