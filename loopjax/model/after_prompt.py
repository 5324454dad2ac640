"""A loop under the last loop's cache, over rows that hold a prompt and what follows it.

It gives what decoding would: the prompt is read in parallel, and each later token on its own.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cache import LoopCache, cache_of_whole_rows
from loopjax.model.output import Output
from loopjax.model.readout_scores import take_columns
from loopjax.model.spec import RunSpec
from loopjax.model.step import trace_cell
from loopjax.recurrence.loop import Outcome


def after_prompt(
    run: Callable[..., Output],
    model: Any,
    index: int,
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    """`run` is one of the other forms of the loop. Side values of no position are the prompt's."""
    (rows, length), prompts = source.shape[:2], spec.prompt_lengths
    assert prompts is not None and cache.layers is None
    passes = trace_cell(model, model.groups[index], start.state, source, context).block_passes
    reads_logits = spec.depth is not None
    held = cache_of_whole_rows(
        model.config, passes, spec.plan.max_loops, rows, length, reads_logits
    )
    context = dataclasses.replace(context, columns=jnp.arange(length)[None])
    whole = run(model, index, spec, start, source, context, held)
    inputs = start, source, context.by_token(rows, decodes=True)

    def one_token(ahead: Int[Array, ""], before: Output) -> Output:
        columns = prompts + ahead
        # A row that has ended runs its last token again, and that result is dropped.
        start, source, context = take_columns(inputs, jnp.minimum(columns, length - 1)[:, None])
        scope = dataclasses.replace(context.scope, rows=context.scope.rows and (rows, 1))
        context = dataclasses.replace(context, scope=scope)
        own = run(model, index, spec, start, source, context, before.cache)

        def put(old: Array, new: Array) -> Array:
            return old.at[jnp.arange(rows), columns].set(new[:, 0], mode="drop")

        def put_side(old: Array, new: Array) -> Array:
            return old.at[..., jnp.arange(rows), columns].set(new[..., 0], mode="drop")

        side = jax.tree.map(put_side, before.in_loops.by_position, own.in_loops.by_position)
        return dataclasses.replace(
            before,
            state=jax.tree.map(put, before.state, own.state),
            exit_loops=jax.tree.map(put, before.exit_loops, own.exit_loops),
            in_loops=dataclasses.replace(before.in_loops, by_position=side),
            cache=own.cache,
        )

    ends = length if context.live is None else (context.live * jnp.arange(1, length + 1)).max(1)
    output = jax.lax.fori_loop(0, (ends - prompts).max(), one_token, whole)
    return dataclasses.replace(output, cache=cache)
