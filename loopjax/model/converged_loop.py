"""A cell's loop that runs to its fixed point, and then once more to record what the cell does."""

import dataclasses
from typing import Any

from jaxtyping import PyTree

from loopjax.errors import require
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cache import LoopCache
from loopjax.model.cell import prepared
from loopjax.model.full_loop import full_loop
from loopjax.model.output import Output
from loopjax.model.spec import RunSpec
from loopjax.model.step import iterate
from loopjax.recurrence.loop import Outcome, Tick, loop
from loopjax.recurrence.plan import Plan


def converged_loop(
    model: Any,
    index: int,
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    config = model.config
    require(
        not (config.routes or config.mixes_states) and config.reads_own_keys,
        "This model cannot loop until it converges, because it routes its tokens, mixes the "
        "states of several iterations, or shares keys between iterations. Run it for a fixed "
        "number of loops.",
    )
    require(
        spec.depth is None and cache.layers is None,
        "A loop that runs until it converges takes no readout and no cache. To use either, give "
        "a number of loops instead. With the readout 'hidden_l2', each token then stops when its "
        "own state has converged.",
    )
    cell = prepared(model.groups[index], spec.plan)

    def step(state: PyTree, tick: Tick) -> PyTree:
        # Fresh dropout would move the fixed point, so each draws as the last iteration will.
        return iterate(model, cell, state, source, context, cache, tick, draws_as=1)[0]

    solved = loop(step, start.state, spec.plan, spec.edit, spec.observe)
    once = spec.but(plan=Plan.fixed(1))
    output = full_loop(model, index, once, Outcome(solved.state), source, context, cache)
    return dataclasses.replace(output, convergence=solved.convergence)
