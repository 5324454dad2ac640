"""Reads a network's state at every depth, in as few passes as the network allows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from loopjax.model.network import Batch, Network
from loopjax.model.spec import RunSpec
from loopjax.recurrence.loop import At, Edit
from loopjax.recurrence.observers import Trace
from loopjax.recurrence.plan import Plan


def read_by_depth(
    model: Network,
    batch: Batch,
    deepest: int,
    read: Callable[[PyTree], PyTree],
    wanted: Bool[ArrayLike, " deepest"] | None = None,
    edit: Edit | None = None,
    mask: Bool[Array, "batch length keys"] | None = None,
) -> tuple[PyTree, PyTree]:
    """`read(state)` stacked over depths, and the edit's carry at the deepest.

    That takes one pass where short runs are the start of long ones, and otherwise one for each
    depth. A depth that is not `wanted` is not read, and gives zeros.
    """
    if model.shares_prefix:
        spec = RunSpec(Plan.fixed(deepest), edit=edit, observe=_Wanted(read, wanted), mask=mask)
        output = model.forward(batch, spec)
        return output.observed, output.edited

    def run(loops: Int[Array, ""]) -> tuple[PyTree, PyTree]:
        output = model.forward(batch, RunSpec(Plan.fixed(loops, deepest), edit=edit, mask=mask))
        return read(output.state), output.edited

    def if_wanted(loops: Int[Array, ""]) -> tuple[PyTree, PyTree]:
        if wanted is None:
            return run(loops)
        compiled = jax.jit(run)  # so that it is traced once
        zeros = jax.tree.map(jnp.zeros_like, compiled.eval_shape(loops))
        return jax.lax.cond(jnp.asarray(wanted)[loops - 1], compiled, lambda _: zeros, loops)

    values, edited = jax.lax.map(if_wanted, jnp.arange(1, deepest + 1))
    return values, jax.tree.map(lambda x: x[-1], edited)


class _Wanted(Trace):
    def __init__(self, read: Callable, wanted: Bool[ArrayLike, " deepest"] | None) -> None:
        super().__init__(read)
        self.wanted = wanted

    def __call__(self, carry: PyTree, at: At, state: PyTree) -> PyTree:
        write = super().__call__
        if self.wanted is None:
            return write(carry, at, state)
        wanted = jnp.asarray(self.wanted)[at.iteration - 1]
        return jax.lax.cond(wanted, lambda: write(carry, at, state), lambda: carry)
