"""A loop whose iterations share cache slots modulo a budget, which has no parallel form.

A token reads what earlier tokens wrote last, so each must finish its loop before the next starts.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from loopjax.layers.cache import LoopCaches, empty_layers, loop_slots
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cell import rehearse
from loopjax.model.full_loop import Looped
from loopjax.recurrence.loop import Outcome
from loopjax.recurrence.plan import Plan


def by_position(
    run: Callable[[Outcome, Hidden, Context, LoopCaches], Looped],
    model: Any,
    index: int,
    plan: Plan,
    start: Outcome,
    source: Hidden,
    context: Context,
    caches: LoopCaches,
) -> Looped:
    config, shape, decodes = model.config, source.shape[:2], caches.blocks is not None
    held = caches
    if not decodes:
        passes = rehearse(model, model.groups[index], start.state, source, context).block_passes
        held = LoopCaches(
            empty_layers(config, passes, loop_slots(config, plan.max_loops), *shape),
            empty_layers(config, config.coda, plan.max_loops, *shape),
        )

    def one_position(held: LoopCaches, inputs: PyTree) -> tuple[LoopCaches, PyTree]:
        start, source, context = jax.tree.map(lambda x: x[:, None], inputs)
        outcome, held, side, depth = run(start, source, context, held)
        return held, jax.tree.map(lambda x: x[:, 0], (outcome, side, depth))

    def swap(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

    inputs = start, source, context.by_token(len(source), decodes)
    held, results = jax.lax.scan(one_position, held, swap(inputs))
    outcome, side, depth = swap(results)
    return Looped(outcome, held if decodes else caches, side, depth)
