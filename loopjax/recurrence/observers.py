"""Folds that choose what is kept of each iteration."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from loopjax.errors import UserError
from loopjax.recurrence.loop import At
from loopjax.recurrence.plan import Plan


def as_pytree(function: Callable | None) -> Any:
    """Lets a bare function cross `jax.jit`. Values that are pytrees already pass unchanged."""
    is_leaf = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if callable(function) and is_leaf else function


def choose(where: Bool[ArrayLike, "*positions"], chosen: PyTree, other: PyTree) -> PyTree:
    """`chosen` at the marked positions, which are the leading axes of each array of a state."""
    mask = jnp.asarray(where)
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(mask.shape + (1,) * (b.ndim - mask.ndim)), a, b),
        chosen,
        other,
    )


def require_loops_named(groups: int | None, *hooks: Any) -> None:
    """An edit or observer for a loop that the model lacks would do nothing."""
    for loop in (getattr(hook, "loop", None) for hook in hooks):
        if groups and isinstance(loop, int) and not 0 <= loop < groups:
            raise UserError(
                f"loop={loop} is out of range. It chooses one of the model's groups, which are "
                f"numbered from 0 to {groups - 1}. To choose a depth, give the iteration instead."
            )


def in_loop(at: At, loop: Int[ArrayLike, ""] | None) -> Bool[Array, ""]:
    return jnp.asarray(True if loop is None else at.loop == loop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Fold:
    """Gives a bare edit or observer function its first carry.

    Args:
        function: The edit or observer.
        initial: Its first carry.
    """

    function: Callable
    initial: PyTree

    def __post_init__(self) -> None:
        self.function = as_pytree(self.function)

    def init(self, state: PyTree, plan: Plan) -> PyTree:
        return self.initial

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _identity(state: PyTree) -> PyTree:
    return state


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Trace:
    """Stacks `function(state)` over iterations; rows of inactive iterations stay zero.

    Args:
        function: What is kept of a state, by default all of it.
        loop: Which of a model's loops, from 0. None means the last.
    """

    function: Callable[[PyTree], PyTree] = _identity
    loop: int | None = None

    def __post_init__(self) -> None:
        self.function = as_pytree(self.function)

    def init(self, state: PyTree, plan: Plan) -> PyTree:
        row = jax.eval_shape(lambda: self.function(state))
        return jax.tree.map(lambda x: jnp.zeros((plan.max_loops, *x.shape), x.dtype), row)

    def __call__(self, carry: PyTree, at: At, state: PyTree) -> PyTree:
        def write(rows: Array, value: Array) -> Array:
            if self.loop is not None:
                value = jnp.where(in_loop(at, self.loop), value, rows[at.iteration - 1])
            return jax.lax.dynamic_update_index_in_dim(rows, value, at.iteration - 1, 0)

        return jax.tree.map(write, carry, self.function(state))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Capture:
    """Keeps each position's state as it was after `iteration`, while the run goes on untouched.

    A position whose iteration is never reached gives its last state.

    Args:
        iteration: One for all, or one for each position.
        loop: Which of a model's loops, from 0. None means the last.
    """

    iteration: Int[ArrayLike, "*positions"]
    loop: int | None = None

    def init(self, state: PyTree, plan: Plan) -> PyTree:
        return state

    def __call__(self, carry: PyTree, at: At, state: PyTree) -> PyTree:
        return choose(in_loop(at, self.loop) & (at.iteration <= self.iteration), state, carry)
