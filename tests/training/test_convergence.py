"""The transformer at its fixed point, in a call and in training."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import Plan, UserError
from loopjax.config.run import parse_config
from loopjax.model.token_flops import forward_flops
from loopjax.training.convergence import RecentSteps
from loopjax.training.example_flops import logged_flops
from loopjax.training.objectives.terms import Term
from loopjax.training.trainer import Diverged
from loopjax_experiments import fixed_point

pytestmark = pytest.mark.interpreted

SIZES = {"vocab_size": 32, "context": 8, "width": 8, "heads": 2, "blocks": 1, "embedding_std": 1.0}
TOKENS = np.arange(12).reshape(2, 6)
PLAN = Plan.until_converged(100, 1e-5)
FIXED_POINT = {"depth.kind": "fixed_point", "model.loops": 40, "optimizer.learning_rate": 0.01}


class Dropping(fixed_point.Settling):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, state, step):
        step.report("loss", jnp.square(state).mean(-1))
        return self.dropout(super().__call__(state, step))


class Counting(loopjax.Cell):
    def __call__(self, state, step):
        return state / step.number


class Swinging(loopjax.Network):
    loops = 3

    def __init__(self, rngs):
        self.table = nnx.Param(jnp.ones((4, 2)))

    def run(self, batch, plan, edit=None, observe=None):
        source = self.table[...][batch["inputs"]]
        return loopjax.loop(lambda x, tick: source - x, 0 * source, plan, edit, observe)

    def read(self, state, batch):
        return state


class Zeros(loopjax.Task):
    def __init__(self, batch_size, seed):
        self.zeros = np.zeros((batch_size, 2), np.int32)

    def batch(self, step):
        return {"inputs": self.zeros, "targets": self.zeros, "weights": self.zeros + 1.0}


def model_of(**keys):
    return loopjax.LoopedTransformer(loopjax.ModelConfig(**SIZES | keys), nnx.Rngs(0))


def test_the_example_is_short_and_public_and_its_gradient_is_the_unrolled_one():
    text = Path(fixed_point.__file__).read_text()
    assert len(text.splitlines()) <= 55 and "from loopjax" not in text
    assert fixed_point.gradient_error() < 1e-3


def test_side_values_of_several_loops_have_the_gradient_that_the_last_iteration_has():
    def reported(model, plan):
        return model(TOKENS, plan=plan).side["loss"][..., -1].sum()

    model, gradient = model_of(cell=Dropping, groups=2), jax.jit(jax.grad(reported))
    for ours, unrolled in zip(
        *(jax.tree.leaves(gradient(model, plan)) for plan in (PLAN, Plan.fixed(100))), strict=True
    ):
        assert np.linalg.norm(ours - unrolled) <= 1e-3 * np.linalg.norm(unrolled)


def test_dropout_keeps_one_mask_to_the_end():
    model, key = model_of(cell=Dropping), jax.random.key(0)
    output = model(TOKENS, plan=PLAN, key=key)
    assert output.convergence.converged and (output.state == 0).any()
    again = model(TOKENS, plan=Plan.fixed(1), key=key, state=output.state)
    np.testing.assert_allclose(again.state, output.state, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "call", "message"),
    [
        ({"modulation": "iteration"}, {}, "iterations differ"),
        ({"step_scale": 0.0, "loops": 100}, {}, "iterations differ"),
        ({"lora_rank": 1, "lora_loops": 2}, {}, "iterations differ"),
        ({"cell": Counting}, {}, "iterations differ"),
        ({"cache_sharing": "first"}, {}, "shares keys"),
        ({}, {"observe": loopjax.Trace()}, "observer cannot be used"),
        ({}, {"readout": "entropy", "threshold": 1.0}, "no readout"),
    ],
)
def test_a_call_that_has_no_fixed_point_is_refused(keys, call, message):
    with pytest.raises(UserError, match=message):
        jax.eval_shape(lambda: model_of(**keys)(TOKENS, plan=PLAN, **call))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective.kind": "prior"}, "keeps no iteration"),
        ({"reuse.share": 0.5}, "keeps no iteration"),
        ({"model.injection": "none"}, "Set model.injection"),
        ({"depth.gradient_loops": 2}, "no effect"),
        ({"depth.max_loops": 8}, "no effect"),
        ({"depth.kind": "fixed", "depth.tolerance": 0.1}, "no effect"),
    ],
)
def test_a_config_that_has_no_meaning_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        parse_config(loopjax.load_config("lm:smoke", FIXED_POINT | keys))


@pytest.fixture(scope="module")
def rows(small_run, tmp_path_factory):
    loopjax.train("lm:smoke", folder := tmp_path_factory.mktemp("run"), small_run | FIXED_POINT)
    return loopjax.read_metrics(folder)


def test_training_lowers_the_loss_and_logs_the_iterations_that_ran(rows):
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert np.mean([row["converged"] for row in rows]) > 0.8
    assert 2 < rows[0]["loops"] < 40 and 2 < rows[0]["gradient_loops"] < 40
    run = parse_config(loopjax.load_config("lm:smoke", FIXED_POINT | {"model.vocab_size": 257}))
    # Forwards: 10, the linearization and the last. Backwards: 6 at one pass each, and two whole.
    flops = logged_flops(run, run.model, 1, {"loops": 10, "gradient_loops": 6})
    ends, one = (forward_flops(run.model, 1, loops) for loops in (0, 1))
    assert flops == pytest.approx(3 * ends + (12 + 6 + 4) * (one - ends))


@pytest.mark.slow
def test_eight_devices_train_as_one(rows, small_run, tmp_path):
    loopjax.train("lm:smoke", tmp_path, small_run | FIXED_POINT | {"mesh.data": 4, "mesh.fsdp": 2})
    for one, eight in zip(rows, loopjax.read_metrics(tmp_path), strict=True):
        for key in ("loss", "gradient_norm", "loops", "gradient_loops", "converged"):
            assert one[key] == pytest.approx(eight[key], rel=1e-3)


def test_a_network_of_ones_own_that_never_converges_is_stopped(tmp_path):
    config = loopjax.default_config()
    config.model, config.task = {"kind": Swinging}, {"kind": Zeros}
    keys = {"depth.kind": "fixed_point", "train.steps": 30, "train.micro_batches": 2}
    with pytest.raises(Diverged, match=r"11 of the last 11 steps .* Raise depth\.tolerance"):
        loopjax.train(config, tmp_path, keys)


def test_a_few_steps_may_miss_but_the_plan_must_be_used():
    recent = RecentSteps(1000)
    for step in range(100):
        recent.add(Term(total=step % 3 > 0, weight=1))
        assert not recent.fault()
    with pytest.raises(UserError, match="has no effect"):
        recent.add(Term(total=0, weight=0))
