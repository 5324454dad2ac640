import jax
import numpy as np
import optax
import pytest
from flax import nnx

from loopjax import UserError, load_config
from loopjax.config.optimizer import OptimizerConfig
from loopjax.config.run import parse_config
from loopjax.layers.parameters import skeleton_of, trainable
from loopjax.training.normuon import POLAR_EXPRESS
from loopjax.training.optimizer import hidden_matrices, learning_rate, make_optimizer

pytestmark = pytest.mark.interpreted

RNG = np.random.default_rng(0)
SHAPES = {"block.kernel": (6, 12), "norm.gain": (6,), "embedding": (5, 6)}


class Weights(nnx.Module):
    loops = 12

    def __init__(self, parts):
        for name, part in parts.items():
            setattr(self, name, nnx.data(part))


def draw():
    return {name: RNG.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}


def moves(start, gradients, **settings):
    """The change to each parameter, at a steady rate of 0.1."""
    config = OptimizerConfig(learning_rate=0.1, warmup_steps=0, final_share=1, **settings)
    return changes(make_optimizer(config, 10, Weights(start)), start, gradients)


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


def test_rates_multiply():
    start, gradients = draw(), draw()
    rates = ("*n*=2", "embedding=5", "norm.*=0")
    moved = moves(start, [gradients], kind=optax.sgd, clip=None, rates=rates)
    for name, multiplier in {"block.kernel": 2, "embedding": 10, "norm.gain": 0}.items():
        np.testing.assert_allclose(moved[name], -0.1 * multiplier * gradients[name], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "adamww"}, "Did you mean 'adamw'"),
        ({"kind": "lbfgs"}, "from gradients and parameters alone"),
        ({"kind": lambda schedule: None}, "must return an optax"),
        ({"rates": "embeding=2"}, "Did you mean 'embedding'"),
        ({"rates": "embedding"}, "a pattern and a multiplier"),
        ({"rates": "embedding=nan"}, "a pattern and a multiplier"),
        ({"average_decay": 1}, "must be below 1"),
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


def normuon_by_singular_values(weights, gradients, rates, steps):
    """In float64, on a matrix as PyTorch lays it out: (outputs, inputs)."""
    mean, variance, (rows, columns) = 0, 0, weights.shape
    for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True)):
        beta = np.interp(step, [0, 300], [0.85, 0.95])
        mean = beta * mean + (1 - beta) * gradient
        u, values, vt = np.linalg.svd(beta * mean + (1 - beta) * gradient, full_matrices=False)
        values /= 1.02 * np.linalg.norm(values) + 1e-6
        for a, b, c in POLAR_EXPRESS:
            values = a * values + b * values**3 + c * values**5
        assert abs(values[0] - 1) < 0.2
        update = u * values @ vt
        variance = 0.95 * variance + 0.05 * (update**2).mean(int(rows >= columns), keepdims=True)
        update /= np.sqrt(variance)
        update *= np.linalg.norm(values) / np.linalg.norm(update)
        update += 0.2 * (1 - step / steps) * weights * (np.sign(update) == np.sign(weights))
        weights = weights - rate * max(1, rows / columns) ** 0.5 * update
    return weights


def test_parcaes_recipe_takes_its_authors_steps():
    names = trainable(skeleton_of(parse_config(load_config("parcae:paper")).make_network))
    hidden = {
        "groups.0.blocks.0.ffn.up.kernel": (4, 16),
        "groups.0.blocks.0.ffn.down.kernel": (16, 4),
        "groups.0.blocks.0.attention.out.kernel": (4, 4),
    }
    others = ("embedding", "groups.0.source_map.kernel", "groups.0.state_map.kernel")
    shapes = hidden | dict.fromkeys((*others, "coda.1.attention.value_table.embedding"), (4, 4))
    assert shapes.keys() <= names.keys()
    random = np.random.default_rng(1)
    start, *gradients = (
        {name: random.normal(0, scale, shape).astype("f") for name, shape in shapes.items()}
        for scale in (3, *[0.05] * 4)  # The gradients are too small to be clipped.
    )
    config = parse_config(load_config("parcae:paper")).optimizer
    moved = changes(make_optimizer(config, 4, Weights(start)), start, gradients)

    rates = np.array([8e-3, 8e-3, 8e-3, 4e-3])
    adam = optax.adam(lambda step: jax.numpy.asarray(rates)[step], 0.8, 0.95, 1e-10)
    expected = changes(adam, start, gradients)
    for name in hidden:
        own = [gradient[name].T.astype(float) for gradient in gradients]
        expected[name] = normuon_by_singular_values(start[name].T, own, rates, 4).T - start[name]
    for name in shapes:
        np.testing.assert_allclose(moved[name], expected[name], atol=1e-5, err_msg=name)


def test_hrm_texts_recipe_holds_its_rate_and_clips_nothing():
    run = parse_config(load_config("hrm_text:paper"))
    steps = np.array([999, 2000, run.train.steps // 2, run.train.steps - 1])
    rates = learning_rate(run.optimizer, steps, run.train.steps)
    np.testing.assert_allclose(rates, [1.1e-4, 2.2e-4, 2.2e-4, 2.2e-4], rtol=1e-6)
    assert run.optimizer.clip is None


def test_muon_leaves_the_exceptions_to_adam():
    start, gradients = draw(), draw()
    moved = moves(start, [gradients], kind="muon", muon_except=("block.*",), weight_decay=0)
    np.testing.assert_allclose(
        moved["block.kernel"], -0.1 * np.sign(gradients["block.kernel"]), 1e-3
    )


def own_layers(rngs):
    def bare(*shape, **declared):
        return nnx.Param(jax.numpy.zeros(shape), **declared)

    block = {
        "linear": nnx.Linear(4, 16, rngs=rngs),
        "value": nnx.LinearGeneral(16, (2, 4), rngs=rngs),
        "joined": nnx.LinearGeneral((2, 4), 16, axis=(-2, -1), rngs=rngs),
        "einsum": nnx.Einsum("bteh,ehnd->btend", (3, 16, 2, 4), rngs=rngs),
        "bare": bare(16, 8),
        "experts": bare(3, 16, 8),
        "narrow": bare(4, 16, role="matrix"),
        # Adam has all of these.
        "bank": bare(32, 16, role="vectors"),
        "scaling": nnx.Einsum("bted,edh->bte", (3, 16, 8), rngs=rngs),
        "table": nnx.Embed(32, 16, rngs=rngs),
        "lora": nnx.LoRA(16, 8, 16, rngs=rngs),
        "gate": nnx.Linear(16, 1, rngs=rngs),
        "router": nnx.Linear(16, 4, kernel_metadata={"role": "readout"}, rngs=rngs),
        "for_each_loop": bare(Weights.loops, 16),
        "few": bare(4, 16),
    }
    parts = {"block": Weights(block), "positions": bare(32, 16)}
    return Weights(parts | {"head": nnx.Linear(16, 32, rngs=rngs)})


def test_muon_finds_the_hidden_matrices_of_a_users_layers():
    assert hidden_matrices(OptimizerConfig("muon"), skeleton_of(own_layers)) == {
        "block.linear.kernel": (4, 16),
        "block.value.kernel": (16, 8),
        "block.joined.kernel": (8, 16),
        "block.einsum.kernel": (3, 16, 8),
        "block.bare": (16, 8),
        "block.experts": (3, 16, 8),
        "block.narrow": (4, 16),
    }


@pytest.mark.parametrize("kind", ["muon", "normuon"])
def test_each_matrix_of_a_stack_or_a_general_kernel_moves_as_it_would_alone(kind):
    start, *gradients = RNG.standard_normal((3, 2, 8, 12)).astype("f") * np.float32([[[1]], [[9]]])
    heads = nnx.LinearGeneral(8, (3, 4), use_bias=False, rngs=nnx.Rngs(0))

    def named(x):
        alone = {"b.first.kernel": x[0], "b.second.kernel": x[1]}
        return alone | {"b.stack": x, "b.heads.kernel": x[0].reshape(8, 3, 4)}

    parts = {name: x for name, x in named(start).items() if "heads" not in name}
    config = OptimizerConfig(kind, 0.1, warmup_steps=0, clip=None)
    optimizer = make_optimizer(config, 10, Weights(parts | {"b.heads": heads}))
    moved = changes(optimizer, named(start), [named(x) for x in gradients])
    alone = np.stack([moved["b.first.kernel"], moved["b.second.kernel"]])
    np.testing.assert_allclose(moved["b.stack"], alone, atol=1e-5)
    np.testing.assert_allclose(moved["b.heads.kernel"].reshape(8, 12), alone[0], atol=1e-5)


def test_a_role_and_not_a_name_gives_the_boost_of_step_scales():
    start = {"a.step_scales": np.ones(3, "f"), "a.sizes": np.ones(3, "f")}
    network = Weights(start | {"a.sizes": nnx.Param(start["a.sizes"], role="step_scale")})
    optimizer = make_optimizer(OptimizerConfig("sgd", step_scale_boost=7), 10, network)
    updates, _ = optimizer.update(start, optimizer.init(start), start)
    np.testing.assert_allclose(updates["a.sizes"], 7 * updates["a.step_scales"], rtol=1e-6)


def test_an_unknown_role_is_refused():
    network = Weights({"w": nnx.Param(np.ones((4, 4)), role="matrx")})
    with pytest.raises(UserError, match=r"parameter w, 'matrx'\. Did you mean 'matrix'"):
        make_optimizer(OptimizerConfig(), 10, network)
