"""The one loop: a scan over any step function, with an edit and an observer."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import require
from loopjax.recurrence.counted import counted_loop
from loopjax.recurrence.fixed_point import Convergence, fixed_point
from loopjax.recurrence.plan import Plan

# Marks the loop's operations in profiles and in compiled programs.
SCOPE = "looped"


class At(NamedTuple):
    """Which of a model's loops is running (from 0), and which iteration has ended (from 1)."""

    loop: int
    iteration: Int[Array, ""]


class Tick(NamedTuple):
    """What a step is told about the iteration that it computes, which counts from 1."""

    iteration: Int[Array, ""]
    time: Float[Array, ""]
    step_size: Float[Array, ""]
    key: PRNGKeyArray | None


class Outcome(NamedTuple):
    """The last state, and the final carries of the observer and of the edit."""

    state: PyTree
    observed: PyTree = None
    edited: PyTree = None
    # Only under `Plan.until_converged`.
    convergence: Convergence | None = None


Step = Callable[[Any, Tick], Any]
Edit = Callable[[Any, At, Any, Any], tuple[Any, Any]]
Observer = Callable[[Any, At, Any], Any]


def first_carry(hook: Edit | Observer | None, state: PyTree, plan: Plan) -> PyTree:
    """An edit or observer starts from what its `init(state, plan)` gives, or else from None."""
    init = getattr(hook, "init", None)
    return init(state, plan) if init else None


def with_hooks(
    before: Outcome, new: PyTree, at: At, edit: Edit | None, observe: Observer | None
) -> Outcome:
    """An iteration's new state, edited and then observed."""
    observed, edited = before.observed, before.edited
    if edit is not None:
        edited, new = edit(edited, at, before.state, new)
    if observe is not None:
        observed = observe(observed, at, new)
    return Outcome(new, observed, edited)


def ticks_of(plan: Plan, key: PRNGKeyArray | None = None) -> Tick:
    """Every iteration's tick, stacked."""
    keys = None if key is None else jax.random.split(key, plan.max_loops)
    return Tick(jnp.arange(1, plan.max_loops + 1), plan.time, plan.step_size, keys)


def branch_choices(plan: Plan) -> tuple[list[str], Int[Array, " iterations"]]:
    """The branches that a loop compiles for `plan`, and which of them each iteration takes."""
    names, choice = ["run"], jnp.zeros(plan.max_loops, jnp.int32)
    for flags, name in ((plan.keeps_gradient, "run_without_gradient"), (plan.active, "skip")):
        if flags is not None:
            choice = jnp.where(flags, choice, len(names))
            names.append(name)
    return names, choice


def loop(
    step: Step,
    state: PyTree,
    plan: Plan,
    edit: Edit | None = None,
    observe: Observer | None = None,
    *,
    key: PRNGKeyArray | None = None,
    index: int = 0,
    remat: Callable[[Callable], Callable] | None = jax.checkpoint,
    until: Callable[[PyTree], Bool[Array, ""]] | None = None,
    unroll: bool = False,
) -> Outcome:
    """Runs `state = step(state, tick)` once for each active iteration of `plan`.

    Under `Plan.until_converged` it runs to a fixed point. All iterations then get the same key, and
    none is kept, so there is nothing to edit, observe, unroll or recompute.

    Args:
        step: Gives the next state.
        state: The first state, any pytree.
        plan: Which iterations run, and which keep their gradient.
        edit: After each step, `edit(carry, at, old, new)` returns its carry and the state to go on
            with.
        observe: Then `observe(carry, at, state)` returns its carry.
        key: Is split into one for each tick.
        index: Is reported as `at.loop`.
        remat: Wraps the body. None keeps all activations.
        until: Makes it a while-loop that ends once `until(state)` holds, and has no gradient.
        unroll: Traces each iteration apart, with a `tick.iteration` that shapes may depend on.
    """
    if plan.seeks_fixed_point:
        hooks = {"edit": edit, "observer": observe, "until": until, "unroll": unroll or None}
        for name, hook in hooks.items():
            require(
                hook is None,
                f"{name} cannot be used with a loop that runs until it converges, because such a "
                "loop keeps no iteration but the last. Leave it out, or run a fixed number of "
                "loops instead.",
            )
        return _converged(step, state, plan, key)

    def run(carry: Outcome, tick: Tick) -> Outcome:
        return with_hooks(carry, step(carry.state, tick), At(index, tick.iteration), edit, observe)

    def skip(carry: Outcome, tick: Tick) -> Outcome:
        return carry

    def run_without_gradient(carry: Outcome, tick: Tick) -> Outcome:
        return jax.lax.stop_gradient(run(carry, tick))

    # Branching on a scalar makes skipped work free; `where` would pay for it and leak NaNs.
    names, choice = branch_choices(plan)
    by_name = {"run": run, "run_without_gradient": run_without_gradient, "skip": skip}
    if remat and len(names) > 1 and not unroll:
        # Or all that the backward pass reads would be results of a branch, and every other branch
        # would have to write as many zeros.
        by_name["run"] = remat(run)
    branches = [by_name[name] for name in names]

    def body(carry: Outcome, inputs: tuple[Int[Array, ""], Tick]) -> tuple[Outcome, None]:
        return jax.lax.switch(inputs[0], branches, carry, inputs[1]), None

    ticks = ticks_of(plan, key)
    first = Outcome(state, first_carry(observe, state, plan), first_carry(edit, state, plan))
    if until is not None:

        def unfinished(carry: tuple[Int[Array, ""], Outcome]) -> Bool[Array, ""]:
            return (carry[0] < plan.loops) & ~until(carry[1].state)

        def advance(carry: tuple[Int[Array, ""], Outcome]) -> tuple[Int[Array, ""], Outcome]:
            done, outcome = carry
            return done + 1, run(outcome, jax.tree.map(lambda x: x[done], ticks))

        return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), first))[1]
    # With no checkpoint outside the branch, each iteration would keep a copy of the weights.
    wrap = remat or (lambda function: function)
    with jax.named_scope(SCOPE):
        if not unroll and plan.backward and len(names) > 1:
            return _counted(wrap(run), first, plan, ticks)
        if not unroll:
            is_flat = bool(plan.backward and plan.backward.unrolled)
            return jax.lax.scan(wrap(body), first, (choice, ticks), unroll=is_flat)[0]
        for done in range(plan.max_loops):
            tick = jax.tree.map(operator.itemgetter(done), ticks)._replace(
                iteration=np.int32(done + 1)
            )
            known = [functools.partial(branch, tick=tick) for branch in branches]
            first = wrap(functools.partial(jax.lax.switch, choice[done], known))(first)
        return first


def _counted(run: Callable, first: Outcome, plan: Plan, ticks: Tick) -> Outcome:
    """An iteration that keeps no gradient stops it, so only those after the last such one count."""
    assert plan.backward
    start, room = None, plan.max_loops
    if plan.keeps_gradient is not None:
        stops = ~plan.keeps_gradient & (ticks.iteration <= plan.loops)
        start = jnp.where(stops, ticks.iteration, 0).max()
        room = min(room, plan.backward.most_loops or room)
        start = jnp.maximum(start, plan.loops - room)

    def body(carry: Outcome, done: Int[Array, ""]) -> Outcome:
        return run(carry, jax.tree.map(lambda x: x[done], ticks))

    return counted_loop(body, first, start, plan.loops, room)


def _converged(step: Step, state: PyTree, plan: Plan, key: PRNGKeyArray | None) -> Outcome:
    def with_key(state: PyTree, tick: Tick) -> PyTree:
        return step(state, tick._replace(key=key))

    # NumPy's, since a traced value would not live until the backward pass.
    first = Tick(np.int32(1), np.float32(0), np.float32(1), None)  # type: ignore[arg-type]
    with jax.named_scope(SCOPE):
        state, convergence = fixed_point(with_key, state, first, plan)
    return Outcome(state, convergence=convergence)
