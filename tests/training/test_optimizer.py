import jax
import numpy as np
import optax
import pytest

from loopjax.config.optimizer import OptimizerConfig
from loopjax.training.optimizer import learning_rate, update, zero_moments

RNG = np.random.default_rng(0)
SHAPES = {"block.kernel": (6, 12), "norm.gain": (6,), "embedding": (5, 6)}


def draw():
    return {name: RNG.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}


def test_adamw_equals_optaxs_own_with_clipping_and_no_decay_on_vectors():
    config, ours = OptimizerConfig(), draw()
    mask = {name: len(shape) > 1 for name, shape in SHAPES.items()}
    reference = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.1, 0.9, 0.95, weight_decay=0.1, mask=mask)
    )
    theirs, state, moments = ours, reference.init(ours), zero_moments(config, ours)
    our_update, their_update = jax.jit(update, static_argnums=0), jax.jit(reference.update)
    for step in range(3):
        gradients = draw()
        ours, moments = our_update(config, ours, gradients, moments, step, 0.1)
        changes, state = their_update(gradients, state, theirs)
        theirs = optax.apply_updates(theirs, changes)
    for name in SHAPES:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


def test_muon_moves_hidden_matrices_along_the_gradients_singular_vectors():
    config, start, gradients = OptimizerConfig(kind="muon", weight_decay=0), draw(), draw()
    moments = zero_moments(config, start)
    assert set(moments["second"]) == {"norm.gain", "embedding"}
    moved, _ = jax.jit(update, static_argnums=0)(config, start, gradients, moments, 0, 1.0)
    u, _, vt = np.linalg.svd(gradients["block.kernel"], full_matrices=False)
    gains = u.T @ (start["block.kernel"] - moved["block.kernel"]) @ vt.T / (0.2 * 12**0.5)
    np.testing.assert_allclose(gains, np.eye(6), atol=0.35)
    np.testing.assert_allclose(gains, np.diag(np.diag(gains)), atol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("cosine", [0.1, 1, 1, 0.55, 0.1]), ("wsd", [0.1, 1, 1, 1, 0.1])],
)
def test_schedules_warm_up_and_end_at_the_final_share(schedule, expected):
    config = OptimizerConfig(learning_rate=1.0, schedule=schedule, warmup_steps=10)
    rates = learning_rate(config, np.array([0, 9, 10, 60, 110]), 110)
    np.testing.assert_allclose(rates, expected, atol=1e-6)
