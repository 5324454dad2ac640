"""The objectives that weight every loop, against a separate run to each depth."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.stats import geom

import loopjax
from loopjax.layers.parameters import named_parameters
from loopjax.training.objectives.halting import DepthPrior, Gated

pytestmark = pytest.mark.interpreted

TOKENS, TARGETS = np.random.default_rng(0).integers(0, 11, (2, 3, 5))
WEIGHTS = np.random.default_rng(1).integers(0, 2, (3, 5)).astype(np.float32)
LOOPS = 3
GEOMETRIC = geom.pmf([1, 2, 3], 0.3) / geom.cdf(3, 0.3)
# A spare iteration, as when the depth is drawn.
BATCH = {"inputs": TOKENS, "targets": TARGETS, "weights": WEIGHTS}
BATCH["plan"] = loopjax.Plan.fixed(LOOPS, LOOPS + 1)


def tiny(**options):
    sizes = {"vocab_size": 11, "width": 8, "heads": 2, "blocks": 1, "loops": LOOPS}
    config = loopjax.ModelConfig(**sizes, loop_norm=True, embedding_std=1.0, **options)
    model, rng = loopjax.LoopedTransformer(config, nnx.Rngs(0)), np.random.default_rng(0)
    return jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape, np.float32), model)


def unrolled(model, chances, penalty):
    runs = [model(TOKENS, loops=loops) for loops in range(1, LOOPS + 1)]
    losses = [optax.softmax_cross_entropy_with_integer_labels(r.logits, TARGETS) for r in runs]
    if chances is None:
        a, b = (jax.nn.sigmoid(runs[-1].gate_logits[0, ..., i]) for i in (0, 1))
        chances = jnp.stack([a, (1 - a) * b, (1 - a) * (1 - b)], -1)
    each = (chances * jnp.stack(losses, -1)).sum(-1) + penalty(chances)
    return (each * WEIGHTS).sum() / WEIGHTS.sum()


@pytest.mark.parametrize(
    ("objective", "gate", "chances", "penalty"),
    [
        (DepthPrior("uniform"), "none", np.full(3, 1 / 3), lambda p: 0),
        (DepthPrior("geometric"), "none", GEOMETRIC, lambda p: 0),
        (Gated(beta=0.1), "linear", None, lambda p: 0.1 * (p * jnp.log(p)).sum(-1)),
        (
            Gated(penalty="kl", beta=2),
            "mlp",
            None,
            lambda p: 2 * (p * jnp.log(p / GEOMETRIC)).sum(-1),
        ),
    ],
)
def test_the_loss_and_its_gradient_follow_the_formula(objective, gate, chances, penalty):
    def loss(model):
        return jnp.divide(*objective(model, BATCH, jax.random.key(0))["loss"])

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(function))(tiny(gate=gate)))
        for function in (loss, lambda model: unrolled(model, chances, penalty))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [(Gated(), {}, "needs a gate"), (DepthPrior(), {"groups": 2}, "every loop of one pass")],
)
def test_a_model_that_does_not_fit_is_refused(objective, options, message):
    with pytest.raises(loopjax.UserError, match=message):
        objective(tiny(**options), BATCH, jax.random.key(0))


@pytest.mark.slow
def test_a_gate_is_fitted_without_moving_the_trajectory(small_run, tmp_path):
    joint = {"objective.kind": "gate", "model.gate": "linear"}
    before = loopjax.train(loopjax.load_config("lm:smoke", small_run | joint), tmp_path / "joint")
    refit = {key: value for key, value in small_run.items() if not key.startswith("model.")}
    refit |= {"init.source": str(tmp_path / "joint"), "init.gate": "mlp", "train.steps": 100}
    refit |= {"optimizer.learning_rate": 0.03, "objective.beta": 10.0}
    loopjax.train(loopjax.load_config("finetune:gate", refit), tmp_path / "refit")

    after = loopjax.load(tmp_path / "refit")
    old, new = named_parameters(before), named_parameters(after)
    assert after.config.gate == "mlp"
    for name in (name for name in old | new if not name.startswith("groups.0.gate")):
        np.testing.assert_array_equal(old[name], new[name])
    # So strong an entropy term asks for equal chances of the three depths. The gate sees only the
    # state, which this model hardly changes, so it can do little better than one constant chance.
    stop = np.linspace(0.01, 0.99, 99)
    constant = np.array([stop, (1 - stop) * stop, (1 - stop) ** 2])
    best_constant = (constant * np.log(constant)).sum(0).min()
    penalties = [row["penalty"] for row in loopjax.read_metrics(tmp_path / "refit")]
    assert -np.log(3) < penalties[-1] < best_constant < penalties[0] - 0.05
