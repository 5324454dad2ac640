"""Gathers the records of a model's parts."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from loopjax.errors import unknown
from loopjax.layers.scope import Records
from loopjax.model.config import ModelConfig


def of_loops(loops: Sequence[Records], config: ModelConfig) -> Records:
    """Side values get an axis over the loops, and captured ones take each loop's layers in turn."""
    side = ((each.by_position, each.whole) for each in loops)
    by_position, whole = jax.tree.map(lambda *x: jnp.stack(x), *side)
    captured = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *(each.captured for each in loops))
    # Loops that share a block each change its buffers.
    changes = sum((Records(changes=each.changes) for each in loops), Records()).changes
    return Records(_of_tokens(by_position, config), whole, captured, changes)


def of_stack(stack: str, records: Records, config: ModelConfig) -> Records:
    """Those of the prelude or the coda, under its name."""
    parts = _of_tokens(records.by_position, config), records.whole, records.captured
    by_position, whole, captured = (
        {f"{stack}/{name}": value for name, value in part.items()} for part in parts
    )
    return Records(by_position, whole, captured, records.changes)


def _of_tokens(by_position: dict, config: ModelConfig) -> dict:
    return {name: value[..., config.registers :] for name, value in by_position.items()}


def require_captured(asked: Collection[str], captured: Collection[str], offered: set[str]) -> None:
    for name in asked:
        if not any(each == name or each.endswith(f"/{name}") for each in captured):
            raise unknown("value to capture", name, sorted(offered))
