"""Runs blocks on only the tokens that a router chose. Those see only each other.

Without a cache, the chosen tokens move to the front of their rows, in order, and the blocks run on
that part. Attention is still causal there, so any kernel serves. With a cache,
`exit_loop` saves the work, and the cache says how deep each token went.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from loopjax.families.mor.capacity import Marked
from loopjax.layers.cache import LayerCache, StackCache
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.layers.scope import Records
from loopjax.model.iteration import Iteration

Run = Callable[[Hidden, Iteration], Hidden]
Columns = Int[Array, "batch count"]

# The share of a row that is added to the tokens expected, where their number is not certain.
MARGIN = 1 / 8
# The name under which the cache remembers how many iterations each token has taken.
DEPTH = "depth"


def run_on_selected(
    step: Iteration, chosen: Marked, run: Run, x: Hidden, counts: Sequence[int], at_most: bool
) -> Hidden:
    """`run(x, step)` at the `chosen` tokens, and `x` at the others.

    At each iteration a row has about as many of them as `counts` says, or `at_most` that many.
    """
    layers = step.given.layers
    decodes = isinstance(layers and layers[0], LayerCache)
    # What is captured has a place for every token.
    if step.only_traces or decodes or step.context.scope.wanted:
        if step.model.config.cache_sharing == "none" and not step.only_traces:
            _hide_others(step, chosen)
        scope = step.context.scope
        earlier, scope.records = scope.records, Records()
        y = run(x, step)
        scope.records = earlier + _only_of(chosen, scope.records)
        return jnp.where(chosen[..., None], y, x)

    length, context = x.shape[1], step.context
    if context.live is not None:
        chosen &= context.live
    if context.writes is not None and layers is None:  # Others have been stopped from outside.
        chosen &= context.writes
    is_known = isinstance(step.number, np.integer)
    size = counts[int(step.number) - 1] if is_known else length // 2
    size = min(length, size if is_known and at_most else size + math.ceil(MARGIN * length))
    on_first = functools.partial(_on_first, step, run, jnp.argsort(~chosen, axis=1, stable=True))
    if size == length or (is_known and at_most):
        y, written, records = on_first(size, x)
    else:
        # Devices must agree on the branch. The rare one keeps nothing for the backward pass, or
        # the usual one would have to write as many zeros.
        most = jax.lax.pmax(chosen.sum(1).max(), jax.sharding.get_abstract_mesh().manual_axes)
        usual, rare = (functools.partial(on_first, count) for count in (size, length))
        y, written, records = jax.lax.cond(most <= size, usual, jax.checkpoint(rare), x)
    step.written += written or ()
    context.scope.records += _only_of(chosen, records)
    return jnp.where(chosen[..., None], y, x)


def _only_of(chosen: Marked, records: Records) -> Records:
    side = {name: value * chosen for name, value in records.by_position.items()}
    return dataclasses.replace(records, by_position=side)


def _hide_others(step: Iteration, chosen: Marked) -> None:
    """Every token takes the first iteration, and so overwrites the depth of any that lay there."""
    context = step.context
    seen = chosen = chosen if context.writes is None else chosen & context.writes
    depths = step.remember(DEPTH, step.number, chosen)
    if depths is not None and context.continues:
        seen = depths >= step.number
    mask = seen[:, None] if context.mask is None else seen[:, None] & context.mask
    step.context = dataclasses.replace(context, mask=mask)


def _on_first(
    step: Iteration, run: Run, order: Columns, size: int, x: Hidden
) -> tuple[Hidden, StackCache, Records]:
    """Tokens that were not chosen fill a row up. They come last, so no chosen one sees them."""
    columns = order[:, :size]
    context = _at(step.context, columns, sees_all=step.given.layers is not None)
    part = step.narrowed(_take(step.source, columns), context)
    y = run(_take(x, columns), part)

    def put(whole: Array, values: Array) -> Array:
        return jax.vmap(lambda row, at, new: row.at[at].set(new, unique_indices=True))(
            whole, columns, values.astype(whole.dtype)
        )

    records = part.context.scope.records
    side = {name: put(jnp.zeros(order.shape), x) for name, x in records.by_position.items()}
    return put(x, y), part.cache.layers, dataclasses.replace(records, by_position=side)


def _take(x: Array, columns: Columns) -> Array:
    rows = jnp.broadcast_to(x, (len(columns), *x.shape[1:]))
    return jax.vmap(lambda row, at: row.at[at].get(unique_indices=True))(rows, columns)


def _at(context: Context, columns: Columns, sees_all: bool) -> Context:
    """What these tokens are told. If they share the first iteration's keys, each `sees_all`."""
    if sees_all:
        context = context.with_columns()
    names = ["positions", "rotary", "segments", "mask", "columns"]
    names += ["live", "examples", "writes", "tokens"]
    own = {name: getattr(context, name) for name in names}
    own = jax.tree.map(lambda x: _take(x, columns), own)
    if own["mask"] is not None and not sees_all:
        own["mask"] = jnp.take_along_axis(own["mask"], columns[:, None], axis=2)
    return dataclasses.replace(context, **own)
