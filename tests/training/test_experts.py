"""Training a model with experts: on any mesh, with a balancing bias, with Muon and with LoRA."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.layers.parameters import named_parameters
from loopjax.parallel.batches import place_batch
from loopjax.parallel.mesh import MeshConfig, MeshShape, choose_shape
from loopjax.planning.inputs import planned_run
from loopjax.training.optimizer import hidden_matrices
from loopjax.training.step import Learner

SMALL = {"model.vocab_size": 40, "train.batch_size": 8, "model.experts": 8, "model.loops": 2}
SMALL |= {"model.balance_loss": 0.1, "objective.segment_loops": 1}
BIAS = "groups.0.blocks.0.ffn.router_bias"
IDS = np.random.default_rng(0).integers(0, 40, (2, 8, 16), np.int32)


@functools.cache
def one_step(shape, micro_batches=1, exchange="step", popular=0):
    """The loss, Adam's first moments, which are a multiple of the gradient, and the new bias."""
    run, _ = planned_run("loom:smoke", SMALL)
    batch = {"inputs": IDS[0], "targets": IDS[1], "weights": np.ones(IDS[0].shape, np.float32)}
    learner = Learner(run, loopjax.make_mesh(shape)).running("block", micro_batches, exchange)
    with jax.set_mesh(learner.mesh):
        state = learner.first_state()
        bias = jax.device_put(np.float32(np.arange(8) < popular), state.parameters[BIAS].sharding)
        state.parameters[BIAS] = bias
        state, terms = learner.step(state, place_batch(batch, learner.mesh), 0)
    kernel = state.parameters["groups.0.blocks.0.ffn.experts.up.kernel"]
    assert len(kernel.addressable_shards[0].data) == 8 // MeshShape(*shape).expert
    return jax.device_get((terms["loss"].total, state.optimizer[1][0].mu, state.parameters[BIAS]))


@pytest.mark.parametrize(
    ("shape", "split", "popular"),
    [
        # All tokens choose the two experts of one device, which then needs further rounds.
        ((1, 2, 1, 4), (1, "step"), 2),
        pytest.param((2, 1, 1, 2), (2, "micro_batch"), 0, marks=pytest.mark.slow),
        pytest.param((1, 2, 1, 2), (1, "iteration"), 0, marks=pytest.mark.slow),
    ],
)
def test_a_mesh_with_an_expert_axis_gives_the_step_of_one_device(shape, split, popular):
    found, right = one_step(shape, *split, popular), one_step((1, 1, 1), popular=popular)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7), found, right)


def test_the_bias_moves_by_its_rate_against_the_load():
    moved = one_step((1, 1, 1), popular=2)[2] - (np.arange(8) < 2)
    np.testing.assert_allclose(moved, [-2e-3] * 2 + [2e-3] * 6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.longest
def test_a_model_on_such_a_mesh_scores_and_decodes_as_on_one_device(tmp_path, corpus):
    settings = {"data.train": str(corpus), "mesh.expert": 2, "mesh.tensor": 1, "train.steps": 1}
    loopjax.train("loom:smoke", tmp_path, settings | {"model.lora_rank": 2, "model.lora_loops": 2})
    whole, split = (
        loopjax.load(tmp_path, mesh=loopjax.make_mesh(x)) for x in ((1, 1, 1), (2, 1, 1, 2))
    )
    for rows in (1, 8):
        np.testing.assert_allclose(
            split(IDS[0, :rows]).logits, whole(IDS[0, :rows]).logits, atol=1e-4
        )
    prompts = ["1 times", "12"]
    assert loopjax.generate(split, prompts, 4) == loopjax.generate(whole, prompts, 4)


def test_muon_takes_each_experts_matrices_and_no_router():
    run, _ = planned_run("loom:smoke", SMALL | {"optimizer.kind": "muon"})
    skeleton = Learner(run, loopjax.make_mesh((1, 1, 1))).skeleton
    matrices = hidden_matrices(run.optimizer, skeleton)
    assert matrices["groups.0.blocks.0.ffn.experts.down.kernel"] == (8, 16, 16)
    assert not any("router" in name for name in matrices)


@pytest.mark.interpreted
def test_a_trained_router_is_copied_for_each_loop(tmp_path):
    config = loopjax.ModelConfig(vocab_size=40, width=16, heads=2, blocks=2, loops=1, experts=4)
    source = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    loopjax.export(source, tmp_path / "source")
    for name, added in (("shared", {}), ("own", {"loop_routers": True})):
        loopjax.convert(tmp_path / "source", tmp_path / name, loop_layers=(1, 1), loops=3, **added)
    shared, own = (loopjax.load(tmp_path / name) for name in ("shared", "own"))
    assert named_parameters(own)["groups.0.blocks.0.ffn.routers.kernel"].shape == (3, 16, 4)
    np.testing.assert_allclose(own(IDS[0]).logits, shared(IDS[0]).logits, atol=1e-6)


def test_the_expert_axis_must_divide_the_experts():
    model = loopjax.ModelConfig(experts=6)
    assert choose_shape(MeshConfig(expert=2), 8, 16, 1, model) == (1, 4, 1, 2)
    with pytest.raises(loopjax.UserError, match=r"mesh.expert=4 does not divide model.experts=6"):
        choose_shape(MeshConfig(expert=4), 8, 16, 1, model)
    with pytest.raises(loopjax.UserError, match=r"needs model.experts"):
        choose_shape(MeshConfig(expert=2), 8, 16, 1, loopjax.ModelConfig())


def test_a_rate_for_biases_that_cannot_move_is_refused():
    lora = {"model.lora_rank": 2, "optimizer.only": "*.lora_*", "model.balance_rate": 0.01}
    run, _ = planned_run("loom:smoke", SMALL | lora)
    with pytest.raises(loopjax.UserError, match="balance_rate has no effect"):
        Learner(run, loopjax.make_mesh((1, 1, 1)))
