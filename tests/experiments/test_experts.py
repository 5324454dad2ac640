import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.layers.parameters import named_parameters
from loopjax_experiments.experts import EXPERTS, ExpertBlock, one_step

BIAS = "groups.0.blocks.0.ffn.bias"
pytestmark = pytest.mark.interpreted  # The step on 8 devices is compiled.
CONFIG = {"model": {"block": ExpertBlock}}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folders = {devices: str(tmp_path_factory.mktemp("experts")) for devices in (1, 8)}
    return {devices: (*one_step(devices, folder), folder) for devices, folder in folders.items()}


def test_the_loss_and_the_gradient_are_equal_on_1_and_8_devices(steps):
    (one, model, _), (eight, other, _) = steps.values()
    for name in ("loss", "gradient_norm", "cell/loss", "cell/load/0"):
        assert one[name] == pytest.approx(eight[name], rel=1e-5)
    assert one["gradient_norm"] > 1  # The weights moved that far.
    theirs = named_parameters(other)
    for name, value in named_parameters(model).items():
        np.testing.assert_allclose(value, theirs[name], atol=1e-5, err_msg=name)
    assert len(theirs["groups.0.blocks.0.ffn.up"].sharding.device_set) == 8


def test_the_bias_moves_against_the_load_and_is_saved(steps):
    row, model, folder = steps[8]
    load = np.array([row[f"cell/load/{expert}"] for expert in range(EXPERTS)])
    assert load.sum() == pytest.approx(1)
    bias = np.asarray(named_parameters(model)[BIAS])
    assert 0 < np.abs(bias).max() <= 0.001 + 1e-9  # The mean of the four iterations' changes.
    assert bias[load.argmax()] < 0 < bias[load.argmin()]
    np.testing.assert_array_equal(named_parameters(loopjax.load(folder, config=CONFIG))[BIAS], bias)


def test_the_model_holds_no_random_state():
    config = loopjax.ModelConfig(vocab_size=11, width=8, heads=2, block=ExpertBlock)
    model = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"float32"}
