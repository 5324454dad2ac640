import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from loopjax import Freeze, Plan, Trace, UserError, loop, make_mesh
from loopjax.recurrence.plan import Tally

pytestmark = pytest.mark.interpreted

RNG = np.random.default_rng(0)
WEIGHT = (0.3 * RNG.standard_normal((4, 4))).astype(np.float32)
SOURCE = RNG.standard_normal((8, 4)).astype(np.float32)
PLAN = Plan.until_converged(200, 1e-6)


def solved(weight, source, plan=PLAN):
    return loop(lambda x, tick: jnp.tanh(x @ weight + source), 0 * source, plan)


def test_a_linear_map_gives_the_closed_form_and_its_gradient():
    def iterated(weight, source):
        return jnp.sin(loop(lambda x, tick: x @ weight + source, source, PLAN).state).sum()

    def inverted(weight, source):
        return jnp.sin(source @ jnp.linalg.inv(jnp.eye(4) - weight)).sum()

    # The inner `jit` makes tracers of the closure, which outlive it in the backward pass.
    ours, exact = (
        jax.value_and_grad(jax.jit(each), (0, 1))(WEIGHT, SOURCE) for each in (iterated, inverted)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, exact)


def test_it_stops_at_the_first_iteration_in_which_every_position_is_within_the_tolerance():
    rates, plan = np.float32([[0.5], [0.9]]), Plan.until_converged(100, 1e-3)
    old, count = np.zeros((2, 1)), 1
    while (abs(rates * old + 1 - old) > 1e-3 * abs(rates * old + 1)).any():
        old, count = rates * old + 1, count + 1
    outcome = loop(lambda x, tick: rates * x + 1, jnp.zeros((2, 1)), plan)
    assert (outcome.convergence.iterations, outcome.convergence.converged) == (count, True)
    np.testing.assert_allclose(outcome.state, rates * old + 1, rtol=1e-5)


@pytest.mark.parametrize(("rate", "converges"), [(0.5, True), (-1, False), (1.5, False)])
def test_a_state_may_converge_to_zero_but_not_swing_or_overflow(rate, converges):
    assert loop(lambda x, tick: rate * x, jnp.ones(3), PLAN).convergence.converged == converges


def test_a_part_of_the_first_state_that_is_never_forgotten_keeps_its_gradient():
    def carried(source):
        def step(state, tick):
            return jnp.tanh(state[0] @ WEIGHT + state[1]), state[1]

        return loop(step, (0 * source, source), PLAN).state[0].sum()

    def unrolled(source):
        return solved(WEIGHT, source, Plan.fixed(100)).state.sum()

    np.testing.assert_allclose(jax.grad(carried)(SOURCE), jax.grad(unrolled)(SOURCE), atol=1e-4)


def test_at_an_unstable_point_the_gradient_stays_small_and_the_tally_says_so():
    def total(shift, tally):
        plan = dataclasses.replace(PLAN, tally=tally)
        return loop(lambda x, tick: 3 * x - 2 + shift, jnp.ones(()), plan).state

    gradient, tally = jax.grad(total, (0, 1))(0.0, Tally(*jnp.zeros(4)))
    assert gradient == 1
    assert tally == Tally(solves=1, converged=0, forward_iterations=1, backward_iterations=200)


def test_the_memory_of_the_gradient_does_not_grow_with_the_iterations():
    def temporary_bytes(plan):
        gradient = jax.jit(jax.grad(lambda weight: solved(weight, SOURCE, plan).state.sum()))
        return gradient.lower(WEIGHT).compile().memory_analysis().temp_size_in_bytes

    few, many = (temporary_bytes(Plan.until_converged(most, 1e-6)) for most in (16, 1024))
    assert few == many < temporary_bytes(Plan.fixed(1024)) / 10


@pytest.mark.parametrize("check_vma", [False, True])
def test_devices_run_as_many_iterations_as_one_device_does(check_vma):
    def run(weight, source):
        def loss(weight):
            outcome = solved(weight, source, Plan.until_converged(50, 1e-2))
            return outcome.state.sum(), outcome

        gradient, outcome = jax.grad(loss, has_aux=True)(weight)
        return gradient, outcome.state, outcome.convergence.iterations

    def on_device(weight, source):
        gradient, *rest = run(weight, source)
        return gradient if check_vma else jax.lax.psum(gradient, "data"), *rest

    whole, rows = PartitionSpec(), PartitionSpec("data")
    specs = {"in_specs": (whole, rows), "out_specs": (whole, rows, whole), "check_vma": check_vma}
    with jax.set_mesh(make_mesh((8, 1, 1))):
        shared_out = jax.jit(jax.shard_map(on_device, **specs))(WEIGHT, SOURCE)
    for ours, alone in zip(shared_out, run(WEIGHT, SOURCE), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-5)


def test_every_iteration_draws_the_same_numbers():
    def step(x, tick):
        return x / 2 + jax.random.normal(tick.key, x.shape)

    key = jax.random.key(0)
    state = loop(step, jnp.zeros(3), PLAN, key=key).state
    np.testing.assert_allclose(state, 2 * jax.random.normal(key, (3,)), rtol=1e-4)


@pytest.mark.parametrize(
    ("step", "state", "hooks", "message"),
    [
        (lambda x, tick: x / tick.iteration, SOURCE, {}, "iterations differ"),
        (lambda x, tick: x * tick.step_size, SOURCE, {}, "iterations differ"),
        (lambda x, tick: x // 2, np.arange(3), {}, "integers"),
        (lambda x, tick: x, SOURCE, {"observe": Trace()}, "observer cannot be used"),
        (lambda x, tick: x, SOURCE, {"edit": Freeze(1)}, "edit cannot be used"),
        (lambda x, tick: x, SOURCE, {"until": jnp.all}, "until cannot be used"),
    ],
)
def test_what_has_no_meaning_is_refused(step, state, hooks, message):
    with pytest.raises(UserError, match=message):
        loop(step, state, PLAN, **hooks)


@pytest.mark.parametrize("tolerance", [0, 1, float("nan"), "0.1"])
def test_a_tolerance_is_a_share(tolerance):
    with pytest.raises(UserError, match="relative change"):
        Plan.until_converged(8, tolerance)


def test_a_gradient_that_has_not_converged_where_the_state_has_is_not_a_number():
    def solution(shift, rate):
        start, plan = jnp.asarray(1 / (1 - rate)), Plan.until_converged(30, 1e-3)
        return loop(lambda x, tick: rate * x + shift, start, plan).state

    gradient = jax.jit(jax.grad(solution))
    assert gradient(1.0, 0.5) == pytest.approx(2, rel=1e-2)
    assert np.isnan([gradient(1.0, rate) for rate in (0.99, 2.0, -1.5)]).all()
