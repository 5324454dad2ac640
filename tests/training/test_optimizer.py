import jax
import numpy as np
import optax
import pytest

from loopjax import UserError
from loopjax.config.optimizer import OptimizerConfig
from loopjax.training.optimizer import learning_rate, make_optimizer

RNG = np.random.default_rng(0)
SHAPES = {"block.kernel": (6, 12), "norm.gain": (6,), "embedding": (5, 6)}


def draw():
    return {name: RNG.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}


def moves(start, gradients, **settings):
    """The change to each parameter, at a steady rate of 0.1."""
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=0, final_share=1, **settings)
    return changes(make_optimizer(config, 10, start), start, gradients)


def changes(optimizer, start, gradients):
    now, state, update = start, optimizer.init(start), jax.jit(optimizer.update)
    for gradient in gradients:
        updates, state = update(gradient, state, now)
        now = {name: now[name] + np.asarray(updates[name]) for name in now}
    return {name: now[name] - start[name] for name in now}


@pytest.mark.parametrize("kind", ["adamw", "lion"])
def test_a_named_kind_equals_optaxs_own_with_clipping_and_no_decay_on_vectors(kind):
    start, gradients = draw(), [draw() for _ in range(3)]
    mask = {name: len(shape) > 1 for name, shape in SHAPES.items()}
    own = getattr(optax, kind)(0.1, 0.9, 0.95, weight_decay=0.1, mask=mask)
    theirs = changes(optax.chain(optax.clip_by_global_norm(1.0), own), start, gradients)
    for name, value in moves(start, gradients, kind=kind).items():
        np.testing.assert_allclose(value, theirs[name], atol=1e-5)


def test_rates_multiply_and_a_setting_that_is_not_read_is_named(capsys):
    start, gradients = draw(), draw()
    rates = ("*n*=2", "embedding=5", "norm.*=0")
    moved = moves(start, [gradients], kind=optax.sgd, clip=None, rates=rates, b2=0.5)
    for name, multiplier in {"block.kernel": 2, "embedding": 10, "norm.gain": 0}.items():
        np.testing.assert_allclose(moved[name], -0.1 * multiplier * gradients[name], atol=1e-5)
    warned = [line.partition("=")[0] for line in capsys.readouterr().err.splitlines()]
    assert warned == ["optimizer.b2", "optimizer.weight_decay"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "adamww"}, "Did you mean 'adamw'"),
        ({"kind": "lbfgs"}, "from gradients and parameters alone"),
        ({"kind": lambda schedule: None}, "must return an optax"),
        ({"rates": "embeding=2"}, "Did you mean 'embedding'"),
        ({"rates": "embedding"}, "a pattern and a multiplier"),
        ({"rates": "embedding=nan"}, "a pattern and a multiplier"),
        ({"average_decay": 1}, "between 0 and 1"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        moves(draw(), [], **settings)


def test_muon_moves_hidden_matrices_along_the_gradients_singular_vectors():
    start, gradients = draw(), draw()
    moved = moves(start, [gradients], kind="muon", weight_decay=0)
    np.testing.assert_allclose(moved["embedding"], -0.1 * np.sign(gradients["embedding"]), 1e-3)
    vector = {"norm.gain": start["norm.gain"]}
    assert moves(vector, [vector], kind="muon")["norm.gain"].all()  # with no matrix to train
    u, _, vt = np.linalg.svd(gradients["block.kernel"], full_matrices=False)
    gains = u.T @ moved["block.kernel"] @ vt.T / (-0.1 * 0.2 * 12**0.5)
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
