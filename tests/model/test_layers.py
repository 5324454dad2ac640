"""Layers that are rearranged for speed, beside their plain formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from loopjax import backend
from loopjax.layers import linear
from loopjax.layers.norms import Norm
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.dtypes import reconfigured

pytestmark = pytest.mark.interpreted

RNG = np.random.default_rng(0)
X = 3 * RNG.standard_normal((2, 3, 8)).astype(np.float32)
TOKENS = RNG.integers(257, size=(2, 8))


def assert_close(ours, theirs, tolerance=1e-5):
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * max(1, np.abs(b).max()))


def two_derivatives(function):
    def total(x):
        return jnp.sin(function(x)).sum()

    return jax.jit(lambda x: (function(x), *jax.jvp(jax.grad(total), (x,), (x[::-1],))))(X)


@pytest.mark.parametrize("replaces_stream", [False, True])
def test_the_norm_has_the_derivatives_of_its_formula(replaces_stream):
    def plain(x):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 0.5)

    norm = functools.partial(Norm(8, 0.5, gain=False), replaces_stream=replaces_stream)
    assert_close(two_derivatives(norm), two_derivatives(plain))


@pytest.mark.parametrize(("keep_as", "tolerance"), [(None, 1e-5), (jnp.bfloat16, 1e-2)])
def test_the_cross_entropy_has_the_derivatives_of_optaxs(keep_as, tolerance):
    targets = TOKENS[:, :3] % 8
    ours = two_derivatives(lambda x: cross_entropy(x, targets, keep_as))
    theirs = two_derivatives(lambda x: optax.softmax_cross_entropy_with_integer_labels(x, targets))
    assert_close(ours[0], theirs[0])
    assert_close(ours, theirs, tolerance)


def loss_and_gradient(model):
    traced = jax.jit(jax.value_and_grad(lambda model: jnp.sin(model(TOKENS).logits).mean()))
    return traced(model), str(traced.trace(model).jaxpr)


@pytest.mark.parametrize(("family", "platform"), [("huginn", "cpu"), ("ouro", "gpu")])
def test_joined_projections_change_nothing(random_model, family, platform, monkeypatch):
    apart, program = loss_and_gradient(random_model(family))
    monkeypatch.setitem(linear.FEWEST_JOINED_ROWS, platform, 1)
    monkeypatch.setattr(backend, "platform", lambda: platform)
    monkeypatch.setattr(backend, "is_ampere_or_later", lambda: False)
    with jax.make_user_context(default_value=None)("joined"):  # so that it is traced again
        joined, other_program = loss_and_gradient(random_model(family))
    assert other_program.count("dot_general") < program.count("dot_general")
    assert_close(joined, apart)


def test_a_narrow_stream_is_rounded_inside_the_loop_alone(random_model):
    wide = reconfigured(random_model("ouro"), dtype="bfloat16")
    narrow = reconfigured(wide, narrow_stream=True)
    before, after = (model(TOKENS, capture="block_output") for model in (wide, narrow))
    assert [x.captured["block_output"].dtype for x in (before, after)] == ["float32", "bfloat16"]
    assert after.state.dtype == "float32"
    assert_close(after.logits, before.logits, 5e-2)
