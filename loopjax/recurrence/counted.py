"""A loop whose length is known only as it runs, and which has a gradient all the same.

JAX differentiates only a scan, which stores and reloads activations for the iterations that it
skips too. Here the backward pass is a second while-loop, over the iterations that ran.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Int, PyTree

Index = Int[Array, ""]
# The scope of the first iterations, which keep nothing, for those who count their work.
WITHOUT_GRADIENT = "without_gradient"

# Leaves in a fixed order, with None for each that plays no part.
Leaves = list[Any]
# From what the body closes over, its carry and the iteration's index, to the next carry.
Body = Callable[[Leaves, Leaves, Index], Leaves]


@jax.tree_util.register_static
class _Structure(NamedTuple):
    tree: Any


class _Kept(NamedTuple):
    """The body's derivative, whose leaves are each in a stack or the same in every iteration."""

    derivative: _Structure
    stacks: Leaves
    constants: Leaves
    # The closed-over values that get a gradient.
    moving: Leaves
    start: Index
    end: Index


def counted_loop(
    body: Callable[[PyTree, Index], PyTree],
    carry: PyTree,
    start: Index | None,
    end: Index,
    room: int,
) -> PyTree:
    """`carry = body(carry, index)` for each index below `end`.

    The gradient goes through those from `start`, or else all, which are at most `room`. It has no
    derivative in forward mode, and no second one.
    """
    trace = jax.make_jaxpr(body, return_shape=True)
    traced, after = trace(carry, jnp.int32(0))
    if _types(after) != _types(carry):  # As in a scan, a Python number takes the body's type.
        carry = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), carry, after)
        traced, _ = trace(carry, jnp.int32(0))

    def flat_body(constants: Leaves, leaves: Leaves, index: Index) -> Leaves:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(*leaves, index)

    leaves, tree = jax.tree.flatten(carry)
    bounds = jax.tree.map(jnp.int32, (start, end))
    return jax.tree.unflatten(tree, _loop(flat_body, room, list(traced.consts), leaves, *bounds))


def _types(tree: PyTree) -> PyTree:
    return [jax.typeof(x).dtype for x in jax.tree.leaves(tree)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loop(body: Body, room: int, constants: Leaves, carry: Leaves, start: Any, end: Index) -> Any:
    return _first_iterations(body, constants, carry, end)


def _first_iterations(body: Body, constants: Leaves, carry: Leaves, count: Index) -> Leaves:
    return jax.lax.fori_loop(0, count, lambda index, x: body(constants, x, index), carry)


def _forward(body: Body, room: int, *arguments: Any) -> tuple[Leaves, _Kept]:
    constants, carry, start, end = custom_vjp_primal_tree_values(arguments)
    moves = [x.perturbed and _is_real(x.value) for x in arguments[0]]
    if start is None:
        start = jnp.int32(0)
    else:
        with jax.named_scope(WITHOUT_GRADIENT):
            carry = _first_iterations(body, constants, carry, start)

    def linearised(constants: Leaves, carry: Leaves, index: Index) -> tuple[Leaves, Callable]:
        def run(moving: Leaves, real: Leaves) -> tuple[Leaves, Leaves]:
            new = body(_filled(moving, constants), _filled(real, carry), index)
            return _real(new), new

        inputs = _where(moves, constants), _real(carry)
        _, derivative, new = jax.linearize(run, *inputs, has_aux=True)
        return new, derivative

    traced, (_, derivative) = jax.make_jaxpr(linearised, return_shape=True)(constants, carry, start)
    shapes, structure = jax.tree.flatten(derivative)
    # Weights reach the derivative as they are, and need no copy for each iteration.
    given = dict(zip(traced.jaxpr.invars, constants, strict=False))
    outputs = traced.jaxpr.outvars[len(carry) :]
    same = [x.val if isinstance(x, Literal) else given.get(x) for x in outputs]
    varies = [x is None for x in same]

    def keep(index: Index, both: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        (old, stacks), row = both, index - start
        results = jaxpr_as_fun(traced)(*constants, *old, index)
        values = _where(varies, results[len(old) :])
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=row, axis=0)
        return results[: len(old)], jax.tree.map(write, stacks, values)

    # The backward pass reads only the rows that are written here.
    empty = jax.tree.map(lambda x: jax.lax.empty((room, *x.shape), x.dtype), _where(varies, shapes))
    carry, stacks = jax.lax.fori_loop(start, end, keep, (carry, empty))
    return carry, _Kept(_Structure(structure), stacks, same, _where(moves, constants), start, end)


def _backward(body: Body, room: int, kept: _Kept, cotangents: Leaves) -> tuple:
    real = [jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_real(x) else None for x in cotangents]

    def derivative(row: Index) -> Callable[[Leaves, Leaves], Leaves]:
        read = functools.partial(jax.lax.dynamic_index_in_dim, index=row, keepdims=False)
        return kept.derivative.tree.unflatten(
            _filled(jax.tree.map(read, kept.stacks), kept.constants)
        )

    # What no loss depends on stays out, as its derivative may be infinite and its cotangent zero.
    wanted = [_is_real(x) and not isinstance(x, SymbolicZero) for x in cotangents]
    live = _feeding(wanted, derivative(jnp.int32(0)), kept.moving, real)

    def step_back(done: Index, sums: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        linear = derivative(kept.end - kept.start - 1 - done)
        transposed = jax.linear_transpose(lambda *x: _where(live, linear(*x)), kept.moving, real)
        of_moving, of_carry = transposed(sums[1])
        return jax.tree.map(jnp.add, sums[0], of_moving), _where(live, of_carry)

    last = _filled(_where(wanted, cotangents), _zeros(_where(live, real)))
    of_moving, of_carry = jax.lax.fori_loop(
        0, kept.end - kept.start, step_back, (_zeros(kept.moving), last)
    )
    # No gradient reaches the first carry through iterations that kept none.
    of_first = jax.tree.map(lambda x: jnp.where(kept.start > 0, 0, x), of_carry)
    return of_moving, of_first, None, None


_loop.defvjp(_forward, _backward, symbolic_zeros=True)


def _feeding(wanted: list[bool], linear: Callable, moving: Leaves, real: Leaves) -> list[bool]:
    """The leaves of the carry from which those that are wanted can be reached."""
    jaxpr = jax.make_jaxpr(linear)(moving, real).jaxpr
    places = [place for place, x in enumerate(real) if x is not None]
    live = {place for place in places if wanted[place]}
    while True:
        _, used = dce_jaxpr(jaxpr, [place in live for place in places])
        of_carry = used[len(used) - len(places) :]
        feeding = {place for place, is_used in zip(places, of_carry, strict=True) if is_used}
        if feeding <= live:
            return [place in live for place in range(len(real))]
        live |= feeding


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _real(leaves: Leaves) -> Leaves:
    return _where([_is_real(x) for x in leaves], leaves)


def _where(flags: Sequence[bool], leaves: Leaves) -> Leaves:
    return [x if flag else None for flag, x in zip(flags, leaves, strict=True)]


def _filled(leaves: Leaves, others: Leaves) -> Leaves:
    return [other if x is None else x for x, other in zip(leaves, others, strict=True)]


def _zeros(leaves: Leaves) -> Leaves:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), leaves)
