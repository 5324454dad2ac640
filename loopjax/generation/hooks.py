"""Edits, observers and first states in generation, where each belongs to one token.

A pass holds whichever tokens happen to run together. So a hook is given one token at a time, and
what it does cannot depend on that.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from loopjax.errors import UserError, require
from loopjax.model.cost import iteration_cost
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import At, Edit, Observer, Outcome, first_carry, with_hooks
from loopjax.recurrence.observers import require_loops_named
from loopjax.recurrence.plan import Plan


class TokenAt(NamedTuple):
    """An `At` that also has the token's position, from 0, and the length of its prompt."""

    loop: int
    iteration: Int[Array, ""]
    position: Int[Array, ""]
    prompt_length: Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class EachToken:
    """An edit or observer of one token, for all of a pass. Its carry begins [batch, length]."""

    hook: Callable
    positions: Int[Array, "batch length"]
    prompt_lengths: Int[Array, " batch"]

    def init(self, state: PyTree, plan: Plan) -> PyTree:
        return jax.vmap(jax.vmap(lambda own: first_carry(self.hook, own, plan)))(state)

    def __call__(self, carry: PyTree, at: At, *states: PyTree) -> PyTree:
        def of_token(position: Array, prompt_length: Array, carry: PyTree, states: tuple) -> PyTree:
            return self.hook(
                carry, TokenAt(at.loop, at.iteration, position, prompt_length), *states
            )

        of_row = jax.vmap(of_token, in_axes=(0, None, 0, 0))
        return jax.vmap(of_row)(self.positions, self.prompt_lengths, carry, states)


def token_state(model: LoopedTransformer) -> PyTree:
    """The shapes of one token's state, without the axes of batch and length."""

    def start(model: LoopedTransformer) -> PyTree:
        state = model.groups[0].start(jnp.zeros((1, 1, model.config.width)), None)
        return jax.tree.map(lambda x: x[0, 0], state)

    return jax.eval_shape(start, model)


def checked_carry(
    model: LoopedTransformer, plan: Plan, edit: Edit | None, observe: Observer | None
) -> PyTree:
    """The shapes of what is observed of a token. Hooks that cannot take one token are refused."""

    def once(state: PyTree, number: Array) -> list[Outcome]:
        first = Outcome(state, first_carry(observe, state, plan), first_carry(edit, state, plan))
        at = TokenAt(0, number, number, number)
        return [first, with_hooks(first, state, at, edit, observe)]  # type: ignore[arg-type]

    require_loops_named(model.config.groups, edit, observe)
    state = token_state(model)
    shapes = functools.partial(jax.tree.map, jnp.shape)
    rule = (
        "In generation, an edit or observer is given one token's state, of shapes "
        f"{shapes(state)}. It must not change the shapes of that state or of its carry. An edit "
        "returns (carry, state), and loopjax.Fold gives a function its first carry. Choose tokens "
        "by at.position, and not by an array."
    )
    try:
        before, after = jax.eval_shape(once, state, np.int32(1))
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(f"{rule} This one raised: {error}") from error
    require(shapes(before) == shapes(after), rule)
    return after.observed


def require_own_start(model: LoopedTransformer, option: str) -> None:
    require(
        iteration_cost(model.config).reads_source and not model.config.routes,
        f"{option} would erase each token. It replaces the loop's first state, and this "
        "model's loop sees the token only through that state. Leave it out, or use a "
        "model that feeds its input into every iteration, as with model.injection.",
    )


def first_states(model: LoopedTransformer, state: PyTree, count: int) -> list[PyTree]:
    """For each of `count` prompts, as arrays of [1, ...]."""
    if state is None:
        return [None] * count
    require_own_start(model, "state")

    def spread(like: jax.ShapeDtypeStruct, given: Array) -> np.ndarray:
        return np.broadcast_to(np.asarray(given, like.dtype), (count, 1, *like.shape))

    like = token_state(model)
    try:
        states = jax.tree.map(spread, like, state)
    except (TypeError, ValueError):
        wanted = jax.tree.map(lambda x: (count, 1, *x.shape), like)
        raise UserError(
            f"state must have the shapes {wanted}, which hold one position's state for each "
            "prompt. A batch of 1 is shared by all prompts. For example, give "
            "model(tokens).state[:, -1:]."
        ) from None
    return [jax.tree.map(operator.itemgetter(index), states) for index in range(count)]
