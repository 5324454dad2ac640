"""The trainer's forms of the loop give the gradient of the plain scan."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.recurrence.loop import Outcome
from loopjax.training import backward
from loopjax.training.objectives import make_objective
from loopjax_experiments.speed.abstract import lower_step, make_learner
from loopjax_experiments.speed.steps import random_text

SMALL = {"model.vocab_size": 64, "model.remat": "products", "train.batch_size": 4}
DRAWN = {"depth.kind": "poisson", "depth.max_loops": 5}


def learner_of(name, overrides):
    return make_learner(name, SMALL | overrides, jax.devices()[:1])


def second_step(learner):
    """The first leaves gates that began at zero open."""
    with jax.set_mesh(learner.mesh):
        state, batch = learner.first_state(), random_text(learner.config)
        for _ in range(2):
            state, terms = learner.step(state, batch, np.int32(0))
    return [terms[name].total for name in ("loss", "gradient_norm")]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("lm:smoke", DRAWN | {"depth.gradient_loops": 2, "depth.by_row": True}),
        ("lm:smoke", {"depth.kind": "progressive", "objective.kind": "progressive"}),
        ("ouro:smoke", DRAWN),
        ("loopformer:smoke", {}),
    ],
)
def test_a_shipped_objective_trains_as_the_same_one_of_a_users(name, overrides, monkeypatch):
    monkeypatch.setitem(backward.LEAST_UNROLLED_FLOPS, "cpu", 0)
    shipped = learner_of(name, overrides)
    objective = make_objective(shipped.config.objective)
    own = learner_of(name, overrides | {"objective": {"kind": lambda *given: objective(*given)}})
    np.testing.assert_allclose(second_step(shipped), second_step(own), rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "is_unrolled"),
    [
        ({}, True),
        ({"model.loops": 9}, False),
        ({"model.remat": "loop"}, False),
        ({"model.width": 64}, False),
    ],
)
def test_only_a_few_large_iterations_are_unrolled(overrides, is_unrolled):
    sizes = {"model.width": 512, "model.loops": 2, "model.blocks": 1, "model.context": 64}
    text = lower_step(learner_of("lm:smoke", sizes | overrides)).as_text(debug_info=True)
    assert ("looped)/while" not in text) == is_unrolled


class Sensitivity(loopjax.Network):
    """It lifts the plan's truncation, and its state is a derivative of its loop."""

    loops = 3

    def __init__(self, rngs):
        self.table = nnx.Param(jax.random.normal(rngs.params(), (64, 64)))

    def run(self, batch, plan, edit=None, observe=None):
        plan = dataclasses.replace(plan, keeps_gradient=np.ones(plan.max_loops, bool))

        def last(x):
            return loopjax.loop(lambda x, tick: jnp.sin(x), x, plan).state

        first = self.table[...][batch["inputs"]]
        return Outcome(jax.jvp(last, (first,), (first,))[1])

    def read(self, state, batch):
        return state


def test_a_users_network_may_change_its_plan_and_take_any_derivative():
    batch = {"inputs": np.arange(8).reshape(4, 2), "targets": np.ones((4, 2), np.int32)}
    batch["weights"] = np.ones((4, 2), np.float32)
    keys = {"model": {"kind": Sensitivity}, "train.batch_size": 4, "depth.gradient_loops": 1}
    learner = make_learner("mealy:smoke", keys, jax.devices()[:1])

    def loss(model):
        return model.losses(model.run(batch, loopjax.Plan.fixed(3)).state, batch).mean()

    with jax.set_mesh(learner.mesh):
        state = learner.first_state()
        [wanted] = jax.tree.leaves(jax.grad(loss)(learner.network(state.parameters)))
        _, terms = learner.step(state, batch, np.int32(0))
    np.testing.assert_allclose(terms["gradient_norm"].total, np.linalg.norm(wanted), rtol=1e-5)
