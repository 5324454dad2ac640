"""What a device holds of whole weights and gradients, and that no result depends on it."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import loopjax
from loopjax.backend import AXES
from loopjax.parallel.batches import place_batch
from loopjax.planning.inputs import planned_run
from loopjax.planning.planner import trace_step
from loopjax.training import tuning
from loopjax.training.exchange import gathers_to_validate
from loopjax.training.refusals import smaller_step
from loopjax.training.step import Learner

# Ouro's parameters in two blocks, which are quicker to build.
LARGE = {"model.blocks": 2, "model.ffn_width": 97_280}
SMALL = {
    **{"model.dtype": "bfloat16", "model.blocks": 1, "model.loops": 3, "model.vocab_size": 40},
    **{"optimizer.frozen": "*.key.kernel", "train.batch_size": 8},
}


def first_moments(shape, *split):
    """After one step they are a multiple of the gradient."""
    run, shapes = planned_run("ouro:smoke", SMALL)
    ids = np.random.default_rng(0).integers(0, 40, (2, *shapes["inputs"].shape), np.int32)
    batch = {"inputs": ids[0], "targets": ids[1], "weights": np.ones(ids[0].shape, np.float32)}
    learner = Learner(run, loopjax.make_mesh(shape)).running(*split)
    with jax.set_mesh(learner.mesh):
        state, terms = learner.step(learner.first_state(), place_batch(batch, learner.mesh), 0)
    totals = [terms[name].total for name in ("loss", "gradient_norm")]
    return jax.device_get((totals, state.optimizer[1][0].mu))


@pytest.fixture(scope="module")
def on_one_device():
    return first_moments((1, 1, 1), "products", 1)


@pytest.mark.parametrize(
    ("shape", "split"),
    [
        ((2, 2, 1), ("block", 2, "micro_batch")),
        ((2, 2, 1), ("block", 1, "iteration")),
        pytest.param((1, 2, 2), ("products", 2, "step"), marks=pytest.mark.slow),
        pytest.param((1, 2, 2), ("loop", 2, "iteration"), marks=pytest.mark.slow),
    ],
)
def test_each_exchange_gives_the_loss_and_gradient_of_one_device(shape, split, on_one_device):
    (totals, moments), (right_totals, right) = first_moments(shape, *split), on_one_device
    np.testing.assert_allclose(totals, right_totals, rtol=0.01)
    for name, value in right.items():
        assert np.linalg.norm(moments[name] - value) <= 0.03 * np.linalg.norm(value), name


def on_tpus(name, overrides, chips):
    run, batch = planned_run(name, overrides)
    device = AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = AbstractMesh((1, chips, 1), AXES, (AxisType.Auto,) * 3, abstract_device=device)
    return Learner(run, mesh), batch


def test_hidden_matrices_are_gathered_in_bfloat16_and_their_gradients_summed_in_float32():
    learner, batch = on_tpus("ouro:smoke", SMALL, 4)

    def text(exchange):
        traced = trace_step(learner.running("block", 2, exchange), batch)
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    with jax.sharding.use_abstract_mesh(learner.mesh):
        once, every = text("micro_batch"), text("iteration")
    gathers = re.findall(r"all_gather.*-> tensor<(\w+)>", once)
    assert sorted(x for x in gathers if x.endswith("f32")) == ["16x40xf32", "40x16xf32"]
    assert sum(x.endswith("bf16") for x in gathers) >= 7
    assert set(re.findall(r"(?s)reduce_scatter.*?-> tensor<[\dx]+(\w+)>", once)) == {"f32"}
    # Left to the compiler, a product as wide as a matrix would be summed over devices as it is.
    assert not re.search(r"dot_general.*-> tensor<(16|32)x(32|48|64)xbf16", every)
    assert re.search(r"reduce\(.*\(tensor<4x(32x16|16x32)xf32>", every)


@pytest.mark.parametrize(
    ("gigabytes", "overrides", "exchanges"),
    [
        (54, {}, ["step", "iteration"]),
        (200, {}, ["step"]),
        (20, {}, ["step", "micro_batch", "iteration"]),
        (10.8, {}, ["iteration"]),
        (10.8, {"mesh.gather_once": True}, ["step", "micro_batch"]),
        (200, {"mesh.gather_once": False}, ["iteration"]),
    ],
)
def test_the_memory_chooses_what_is_gathered_unless_the_user_has(gigabytes, overrides, exchanges):
    # 1.4 billion parameters: 9 GB with one whole gradient, and 15 GB with a sum of them too.
    learner, batch = on_tpus("ouro:paper", LARGE | overrides, 64)
    with jax.sharding.use_abstract_mesh(learner.mesh):
        choices = tuning.candidates(learner, batch, False, gigabytes * 1e9)
    assert list(dict.fromkeys(choice.exchange for choice in choices)) == exchanges
    assert gathers_to_validate(learner, gigabytes * 1e9) == (
        overrides.get("mesh.gather_once", gigabytes > 23)
    )
    advice = smaller_step(learner.running(*choices[-1]))
    assert "micro_batches" not in advice and "remat" not in advice
    assert ("gather_once" in advice) == (exchanges[-1] != "iteration")


@pytest.mark.parametrize(
    ("stored", "overrides", "first"),
    [
        (["block", 2], {}, ("block", 2, "step")),
        (["block", 2], {"mesh.gather_once": False}, ("block", 2, "iteration")),
        (["loop", 2, "micro_batch"], {}, ("loop", 2, "micro_batch")),
        (["loop", 2, "iteration"], {"mesh.gather_once": True}, ("loop", 2, "step")),
    ],
)
def test_a_run_resumes_with_its_stored_choice_where_the_config_allows(
    stored, overrides, first, monkeypatch
):
    run, batch = planned_run("lm:smoke", overrides)
    monkeypatch.setattr(tuning, "CPU_STREAM", 10**9)
    monkeypatch.setattr(tuning, "search", lambda *given: (given[2][0], 0))
    step = tuning.TunedStep(Learner(run, loopjax.make_mesh((1, 2, 1))), {"key": stored})
    assert step._tune("key", None, batch, 0) == first
