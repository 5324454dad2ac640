"""The rules under which a learning rate carries across widths and depths."""

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import UserError
from loopjax.config.optimizer import OptimizerConfig
from loopjax.layers.parameters import named_parameters, trainable, with_parameters
from loopjax.training.optimizer import make_optimizer

pytestmark = pytest.mark.interpreted


def make(**keys):
    sizes = {"vocab_size": 7, "context": 4, "width": 16, "heads": 2, "blocks": 1, "tie_head": False}
    return loopjax.LoopedTransformer(loopjax.ModelConfig(**sizes | keys), nnx.Rngs(0))


def first_update(model, **keys):
    config = OptimizerConfig(warmup_steps=0, clip=None, **keys)
    optimizer, weights = make_optimizer(config, 10, model), trainable(model)
    gradients = {n: np.random.default_rng(0).normal(size=x.shape) for n, x in weights.items()}
    gradients = jax.tree.map(np.float32, gradients)
    return optimizer.update(gradients, optimizer.init(weights), weights)[0]


@pytest.mark.parametrize(("kind", "hidden"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_only_the_rates_of_matrices_fall_with_the_width_and_decay_stays(kind, hidden):
    model, up = make(), "groups.0.blocks.0.ffn.up.kernel"
    plain = first_update(model, kind=kind, weight_decay=0)
    scaled = first_update(model, kind=kind, weight_decay=0.5, base_width=4)
    weights = trainable(model)
    for name, factor in ((up, hidden), ("head.kernel", 1 / 4), ("embedding", 1)):
        expected = factor * plain[name] - 1e-3 * 0.5 * weights[name]
        np.testing.assert_allclose(scaled[name], expected, atol=1e-8, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [({"tie_head": True}, {}, "tie_head=False"), ({}, {"kind": "sgd"}, "none for sgd")],
)
def test_the_rule_for_width_is_refused_where_it_would_not_hold(model, optimizer, message):
    with pytest.raises(UserError, match=message):
        first_update(make(**model), base_width=4, **optimizer)


def test_scaled_updates_are_those_of_a_plain_loop_with_smaller_last_matrices():
    scaled = make(blocks=4, loops=3, residual_scaling=0.6)
    weights = {
        name: x * (0.6 / (3 * 2) if name.endswith(("out.kernel", "down.kernel")) else 1)
        for name, x in named_parameters(scaled).items()
    }
    plain, tokens = with_parameters(make(blocks=4, loops=3), weights), [[1, 2, 3, 4]]
    np.testing.assert_allclose(scaled(tokens).logits, plain(tokens).logits, atol=1e-5)


def test_orthogonal_injection_leaves_just_the_input_along_the_input():
    model = make(injection="orthogonal")
    cell, injection = model.groups[0], model.config.injection_mechanism
    state, source = np.random.default_rng(0).normal(size=(2, 1, 3, 16)).astype(np.float32)
    injected, mixed = injection(cell, 0 * state, source), injection(cell, state, source)
    along = (injected * injected).sum(-1)
    np.testing.assert_allclose((mixed * injected).sum(-1), along, rtol=1e-4)
    # Across it, the state decays as it does under `decay`, by sqrt(0.2) at first.
    unit = source / np.linalg.norm(source, axis=-1, keepdims=True)
    across = state - (state * unit).sum(-1, keepdims=True) * unit
    np.testing.assert_allclose(mixed - injected, 0.2**0.5 * across, atol=1e-5)
