import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopjax import Capture, Fold, Freeze, Plan, Reset, Swap, Trace, UserError, loop

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((4, 4)).astype(np.float32)
START = RNG.standard_normal((2, 3, 4)).astype(np.float32)
MIDDLE = np.array([[False, True, False], [False, False, False]])


def step(weight, x):
    """Each position also reads the one before it, so that an edit spreads."""
    return jnp.tanh(x @ weight + jnp.roll(x, 1, axis=1))


def looped(plan, edit=None, observe=None, weight=WEIGHT):
    return loop(lambda x, tick: step(weight, x), START, plan, edit, observe)


def by_hand(loops, change=lambda iteration, states, new: new):
    states = [START]
    for iteration in range(1, loops + 1):
        states.append(change(iteration, states, np.asarray(step(WEIGHT, states[-1]))))
    return np.stack(states)


def test_every_depth_and_truncation_equals_an_unrolled_loop_from_one_program():
    @jax.jit
    @jax.value_and_grad
    def scanned(weight, loops, gradient_loops):
        return looped(Plan.fixed(loops, 6, gradient_loops), weight=weight).state.sum()

    @jax.value_and_grad
    def unrolled(weight, loops, gradient_loops):
        x = START
        for iteration in range(loops):
            x = step(weight, x)
            x = jax.lax.stop_gradient(x) if iteration < loops - gradient_loops else x
        return x.sum()

    for counts in [(1, 1), (4, 4), (6, 6), (6, 2), (3, 1), (2, 5)]:
        for ours, theirs in zip(scanned(WEIGHT, *counts), unrolled(WEIGHT, *counts), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert scanned._cache_size() == 1


def test_an_inactive_iteration_cannot_spoil_the_gradient():
    def last(x):
        return loop(lambda x, tick: x / (3 - tick.iteration), x, Plan.fixed(2, 4)).state

    assert jax.grad(last)(1.0) == 0.5


def test_a_step_is_told_its_time_and_size_and_gets_its_own_key():
    def record(state, tick):
        return jnp.array([tick.iteration, tick.time, tick.step_size, jax.random.uniform(tick.key)])

    plan = Plan.from_schedule([0.5, 0.25, 0.25], max_loops=4)
    rows = loop(record, jnp.zeros(4), plan, observe=Trace(), key=jax.random.key(0)).observed
    assert rows[:, :3].tolist() == [[1, 0, 0.5], [2, 0.5, 0.25], [3, 0.75, 0.25], [0, 0, 0]]
    assert len(set(rows[:3, 3].tolist())) == 3


def test_observers_keep_what_a_plain_loop_sees():
    states, plan = by_hand(4), Plan.fixed(4)
    np.testing.assert_allclose(looped(plan, observe=Trace()).observed, states[1:], atol=1e-5)
    when = np.array([[1, 2, 3], [4, 9, 0]])
    expected = np.take_along_axis(states, np.minimum(when, 4)[None, ..., None], 0)[0]
    np.testing.assert_allclose(looped(plan, observe=Capture(when)).observed, expected, atol=1e-5)
    total = Fold(lambda total, at, x: total + at.iteration * x.sum(), 0.0)
    expected = sum(index * x.sum() for index, x in enumerate(states))
    np.testing.assert_allclose(looped(plan, observe=total).observed, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "replacement"),
    [
        (Swap(-START, MIDDLE, 2), lambda i, states: -START if i == 2 else None),
        (Reset(MIDDLE, 3, to=1), lambda i, states: states[1] if i == 3 else None),
        (Reset(MIDDLE, 2, to=0), lambda i, states: states[0] if i == 2 else None),
        (Freeze(2, MIDDLE), lambda i, states: states[2] if i > 2 else None),
    ],
)
def test_an_edit_equals_the_same_change_in_a_plain_loop(edit, replacement):
    def change(iteration, states, new):
        other = replacement(iteration, states)
        return new if other is None else np.where(MIDDLE[..., None], other, new)

    expected = by_hand(5, change)[-1]
    assert not np.allclose(expected, by_hand(5)[-1], atol=1e-3)
    np.testing.assert_allclose(looped(Plan.fixed(5), edit).state, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Plan.fixed(0), "from 1"),
        (lambda: Plan.fixed(2.5), "whole number"),
        (lambda: Plan.fixed(5, 4), "at most 4"),
        (lambda: Plan.from_schedule([0.5, 0.4]), "sum to 1"),
        (lambda: Plan.from_schedule([1.5, -0.5]), "positive"),
    ],
)
def test_a_plan_without_meaning_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()
