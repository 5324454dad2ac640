"""Iterates a step until its state stops changing, with a gradient that keeps no iteration.

At a fixed point every iteration has the same Jacobian. The backward pass therefore linearizes one,
and carries the cotangent through it until that too stops changing (Liao et al. 2018).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jaxtyping import Array, Bool, Float, Int, PyTree

from loopjax.errors import require
from loopjax.recurrence.plan import Plan, Tally

# A step as a function of what it closed over, such as weights, and of the state.
Closed = Callable[[list[Array], PyTree], PyTree]


class Convergence(NamedTuple):
    """How a loop under `Plan.until_converged` ended."""

    iterations: Int[Array, ""]
    # The greatest relative change of any position, in the last iteration.
    change: Float[Array, ""]
    converged: Bool[Array, ""]


def worst_of(loops: Sequence[Convergence]) -> Convergence | None:
    if not loops:
        return None
    each = jax.tree.map(lambda *values: jnp.stack(values), *loops)
    return Convergence(each.iterations.max(), each.change.max(), each.converged.all())


class _Series(NamedTuple):
    """The cotangent after some iterations backwards, and the sum of those before it."""

    iterations: Int[Array, ""]
    change: Float[Array, ""]
    cotangent: PyTree
    total: PyTree


def fixed_point(
    step: Callable[[PyTree, PyTree], PyTree], state: PyTree, place: PyTree, plan: Plan
) -> tuple[PyTree, Convergence]:
    """Of `step(state, place)`. `place` says which iteration it is, and may not be read."""
    state = jax.tree.map(jnp.asarray, state)
    require(
        all(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(state)),
        "A state with integers or booleans has no relative change, so it cannot converge. Keep "
        "them out of the state, or use Plan.fixed with until=.",
    )
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, place)
    _, _, is_read = dce_jaxpr_consts(traced.jaxpr, [True] * len(traced.out_avals))
    _, place_is_read = jax.tree.unflatten(jax.tree.structure((state, place)), is_read)
    require(
        not any(jax.tree.leaves(place_is_read)),
        "This loop has no fixed point, as its iterations differ: it reads their number, time or "
        "step size, or has weights for each. Make them alike, or run a fixed number of loops.",
    )

    def closed(constants: list[Array], state: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves((state, place)))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return _solve(closed, plan.max_loops, traced.consts, state, plan.tolerance, plan.tally)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _solve(
    step: Closed, most: int, constants: list[Array], state: PyTree, tolerance: Array, tally: Any
) -> tuple[PyTree, Convergence]:
    def unfinished(carry: tuple[PyTree, Convergence]) -> Bool[Array, ""]:
        _, so_far = carry
        return (so_far.iterations < most) & ~so_far.converged

    def iterate(carry: tuple[PyTree, Convergence]) -> tuple[PyTree, Convergence]:
        old, so_far = carry
        new = step(constants, old)
        change = _greatest(jax.tree.map(_relative_change, new, old, state))
        return new, Convergence(so_far.iterations + 1, change, change <= tolerance)

    unstarted = Convergence(jnp.int32(0), jnp.float32(jnp.inf), jnp.bool(False))
    return jax.lax.while_loop(unfinished, iterate, (state, unstarted))


def _solve_forward(
    step: Closed, most: int, constants: list[Array], state: PyTree, tolerance: Array, tally: Any
) -> tuple[tuple[PyTree, Convergence], tuple]:
    solution, convergence = _solve(step, most, constants, state, tolerance, tally)
    return (solution, convergence), (constants, solution, convergence, tolerance, tally)


def _solve_backward(step: Closed, most: int, saved: tuple, cotangents: tuple) -> tuple:
    constants, solution, forward, tolerance, tally = saved
    given, _ = cotangents
    _, pull_back = jax.vjp(step, constants, solution)
    size = jnp.maximum(_greatest(given), jnp.finfo(jnp.float32).tiny)

    def unfinished(carry: tuple[_Series, _Series]) -> Bool[Array, ""]:
        last, _ = carry
        return (last.iterations < most) & (last.change > tolerance)

    def iterate(carry: tuple[_Series, _Series]) -> tuple[_Series, _Series]:
        last, best = carry
        _, cotangent = pull_back(last.cotangent)
        change = _greatest(jax.tree.map(jnp.subtract, cotangent, last.cotangent)) / size
        total = jax.tree.map(jnp.add, last.total, last.cotangent)
        new = _Series(last.iterations + 1, change, cotangent, total)
        # Away from a stable point the series has no bound, so it is cut where it was calmest.
        is_best = (change < best.change) | (new.iterations == 1)
        return new, jax.tree.map(functools.partial(jnp.where, is_best), new, best)

    first = _Series(jnp.int32(0), jnp.float32(jnp.inf), given, jax.tree.map(jnp.zeros_like, given))
    last, best = jax.lax.while_loop(unfinished, iterate, (first, first))
    total, converged = best.total, forward.converged & (last.change <= tolerance)
    if tally is None:  # The caller sees only whether the state converged, so this must show.
        missed = forward.converged & ~converged
        total = jax.tree.map(lambda x: jnp.where(missed, jnp.nan, x), total)
    else:
        tally = Tally(*map(jnp.float32, (1, converged, forward.iterations, last.iterations)))
    of_constants, _ = pull_back(total)
    # What is left of the cotangent is that of any part of the first state that is never forgotten.
    return of_constants, best.cotangent, None, tally


_solve.defvjp(_solve_forward, _solve_backward)


def _relative_change(new: Array, old: Array, first: Array) -> Float[Array, "*positions"]:
    """A vector that shrinks for ever has arrived once it is nothing beside its first value."""
    change, size, first_size = map(_length, (new - old, new, first))
    limits = jnp.finfo(jnp.float32)
    size = jnp.maximum(size, limits.eps * first_size + limits.tiny)
    return jnp.where(jnp.isfinite(size), change / size, jnp.inf)


def _length(x: Array) -> Float[Array, "*positions"]:
    return jnp.linalg.norm(jnp.abs(jnp.atleast_1d(x)).astype(jnp.float32), axis=-1)


def _greatest(tree: PyTree) -> Float[Array, ""]:
    """In magnitude and on any device, so that all run as many iterations. NaN is infinite."""
    magnitudes = (jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)) for x in jax.tree.leaves(tree))
    greatest = jnp.max(jnp.array([x.max(initial=0) for x in magnitudes], jnp.float32))
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        greatest = jax.lax.pmax(greatest, axis)
    return greatest
