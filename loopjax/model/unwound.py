"""A prompt whose tokens find one another's keys in the cache, where a ring would be too short."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from loopjax.layers.cache import RingCache
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.cache import LoopCache
from loopjax.model.output import Output
from loopjax.model.spec import RunSpec
from loopjax.recurrence.loop import Outcome


def with_rings_unwound(
    run: Callable[..., Output],
    model: Any,
    index: int,
    spec: RunSpec,
    start: Outcome,
    source: Hidden,
    context: Context,
    cache: LoopCache,
) -> Output:
    """`run` is given a place for every token, and the rings then take the last of them."""
    rows, length = source.shape[:2]
    live = jnp.ones((rows, length), bool) if context.live is None else context.live
    last = jnp.where(live, context.places, 0).max(1)

    def is_ring(part: Any) -> bool:
        return isinstance(part, RingCache)

    def unwound(part: Any) -> Any:
        return part.unwound(length) if is_ring(part) else part

    def wound(part: Any, written: Any) -> Any:
        return part.wound(written, last) if is_ring(part) else written

    whole = jax.tree.map(unwound, cache, is_leaf=is_ring)
    output = run(model, index, spec, start, source, context, whole)
    cache = jax.tree.map(wound, cache, output.cache, is_leaf=is_ring)
    return dataclasses.replace(output, cache=cache)
