import jax
import numpy as np
import pytest
from flax import nnx

from loopjax import LoopedTransformer, ModelConfig
from loopjax.layers.parameters import named_parameters, with_parameters

SIZES = {"vocab_size": 11, "context": 16, "width": 16, "heads": 2, "blocks": 1, "loops": 3}


@pytest.fixture(scope="session")
def make_model():
    """Weights come from NumPy, which compiles nothing and leaves none at a neutral value."""

    def make(**options):
        config = ModelConfig(**SIZES | options)
        skeleton = jax.eval_shape(lambda: LoopedTransformer(config, nnx.Rngs(0)))
        rng = np.random.default_rng(0)
        values = {
            name: (name.endswith("gain") + 0.2 * rng.standard_normal(x.shape)).astype(np.float32)
            for name, x in named_parameters(skeleton).items()
        }
        return with_parameters(skeleton, jax.device_put(values))

    return make


@pytest.fixture(scope="session")
def tokens():
    return np.random.default_rng(1).integers(0, SIZES["vocab_size"], (2, 8)).astype(np.int32)
