import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopjax import Plan, loop
from loopjax.recurrence.plan import Backward

RNG = np.random.default_rng(0)
WEIGHTS = {"w": RNG.standard_normal((4, 4)).astype(np.float32), "x": np.ones((3, 4), np.float32)}


def for_training(plan, most=None):
    return dataclasses.replace(plan, backward=Backward(most))


def step(w, state, iteration):
    """With a count, a key, a Python number, and a value whose derivative is infinite."""
    key, draw = jax.random.split(state["key"])
    x = jnp.tanh(state["x"] @ w + state["echo"] + jax.random.normal(draw, (4,)) / iteration)
    logged = jnp.sqrt(jnp.square(x - x).sum())
    return {"x": x, "echo": state["x"].mean(), "n": state["n"] + 1, "key": key, "logged": logged}


def first(weights):
    return {"x": weights["x"], "echo": 0, "n": 0, "key": jax.random.key(0), "logged": 0.0}


@pytest.mark.parametrize("remat", [jax.checkpoint, None])
def test_every_depth_and_truncation_equals_an_unrolled_loop_from_one_program(remat):
    def counted(weights, loops, gradient_loops):
        plan = for_training(Plan.fixed(loops, 6, gradient_loops))
        run = lambda state, tick: step(weights["w"], state, tick.iteration)  # noqa: E731
        state = loop(run, first(weights), plan, remat=remat).state
        return state["x"].sum(), (state["n"], state["logged"])

    def unrolled(weights, loops, gradient_loops):
        state = first(weights)
        for done in range(loops):
            state = step(weights["w"], state, done + 1)
            state = jax.lax.stop_gradient(state) if done < loops - gradient_loops else state
        return state["x"].sum(), (state["n"], state["logged"])

    compiled = jax.jit(jax.value_and_grad(counted, has_aux=True))
    for counts in [(1, 1), (4, 4), (6, 6), (6, 2), (3, 1), (2, 5), (2, 0)]:
        ours = compiled(WEIGHTS, *counts)
        theirs = jax.value_and_grad(unrolled, has_aux=True)(WEIGHTS, *counts)
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            assert np.isfinite(a).all()
            np.testing.assert_allclose(a, b, atol=1e-4)
    assert compiled._cache_size() == 1
    np.testing.assert_allclose(counted(WEIGHTS, 4, 1)[0], unrolled(WEIGHTS, 4, 1)[0], atol=1e-5)


def test_memory_holds_the_iterations_with_a_gradient_and_no_copy_of_the_weights():
    weight, x = jnp.ones((256, 256)), jnp.ones((16, 256))

    def working_bytes(deepest, gradient_loops):
        def loss(weight, loops):
            plan = for_training(Plan.fixed(loops, deepest, gradient_loops), gradient_loops)
            return loop(lambda x, tick: jnp.tanh(x @ weight), x, plan).state.sum()

        compiled = jax.jit(jax.grad(loss)).lower(weight, 3).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    shallow = working_bytes(8, 4)
    assert working_bytes(64, 4) < shallow + x.nbytes
    assert shallow + 50 * x.nbytes < working_bytes(64, None) < shallow + 70 * x.nbytes
