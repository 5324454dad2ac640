"""What stands in for the compiler in many tests gives the compiler's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import loopjax

from . import interpreter

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
IDS = np.array([[2, -1, 7, 0], [0, 0, -9, 1], [1, 3, 2, 4]], np.int32)  # Some are out of bounds.


def indexing(x, ids):
    start = ids[0, 2]
    return (
        x[ids],
        x.at[:, ids].get(mode="fill", fill_value=3),
        jnp.take_along_axis(x, ids[..., None], 2, mode="clip"),
        jax.vmap(lambda rows, own: rows[own, 1:3])(x, ids),
        x.at[ids].add(1),
        x.at[:, ids[2]].set(x + 1),
        jax.vmap(lambda rows, own: rows.at[own].add(rows, mode="clip"))(x, ids),
        lax.dynamic_slice(x, (start, 1, 0), (2, 2, 5)),
        lax.dynamic_update_slice(x, x[:1, :2], (0, start, 0)),
        lax.pad(x, 2.0, ((0, 1, 0), (2, 0, 1), (-1, -2, 2)))[::-1, ::2],
        *jnp.unstack(jnp.stack(jnp.split(jnp.tile(x, (1, 2, 1)), 2, 1), 2), axis=1),
    )


def arithmetic(x, ids):
    return (
        jnp.einsum("abc,dbc->dba", x, x[:2]),
        lax.cumsum(x, 1, reverse=True) + x.max(0) * x.argmax(2)[..., None] ** 2,
        jax.nn.gelu(x, approximate=False) + jax.nn.log_softmax(x) + jax.nn.softplus(x),
        (lax.div(ids, 2), lax.rem(ids, 2), ids // 2, lax.shift_right_logical(ids, 3)),
        ((x * 1e10).astype(jnp.int32) // 2**16, x.astype(jnp.bfloat16), x.view(jnp.uint32)),
        ((ids > 0).all(1), (ids > 2).any(0), jnp.sort(x), jnp.sin(2.0)),
    )


def loops(x, ids):
    def body(carry, row):
        return lax.switch(ids[0, 0], [jnp.sin, jnp.cos, jnp.tanh], carry + row), carry * x[0]

    def loss(x):
        return lax.scan(jax.checkpoint(body), x[0], x, reverse=True)[1].sum()

    def tripled(row):
        return lax.while_loop(lambda row: abs(row).sum() < 50, lambda row: 3 * row, row)

    return jax.value_and_grad(loss)(x), tripled(ids), jax.vmap(tripled)(x)


def draws(x, ids):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(ids[0, 1]), 7), (2, 3))
    return (
        jax.random.key_data(keys[1]),
        jax.vmap(lambda key: jax.random.normal(key, (2, 5)))(keys[0]),
        jax.random.randint(keys[1, 2], (9,), 0, 100),
        jax.random.uniform(keys[0, 1], (9,), jnp.bfloat16),
    )


def assert_same_as_compiled(function, *arguments):
    with interpreter.interpreting():
        found = jax.jit(lambda *given: function(*given))(*arguments)
    expected = jax.jit(function)(*arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (jax.typeof(ours), ours.committed) == (jax.typeof(theirs), theirs.committed)
        tolerance = 1e-5 if ours.dtype == np.float32 else 0
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("function", [indexing, arithmetic, loops, draws])
def test_operations_give_the_compilers_results_without_it(function, monkeypatch):
    compiled = []

    def compile_and_run(*arguments, name, real=interpreter.compile_and_run, **call):
        compiled.append(name)
        return real(*arguments, name=name, **call)

    monkeypatch.setattr(interpreter, "compile_and_run", compile_and_run)
    assert_same_as_compiled(function, X, IDS)
    assert "<lambda>" not in compiled


def test_a_models_gradient_is_the_compilers(random_model):
    def loss(model):
        return jax.nn.log_softmax(model(abs(IDS)).logits)[..., 0].mean()

    assert_same_as_compiled(jax.value_and_grad(loss), random_model("ouro"))


def test_a_donated_array_is_gone_and_several_devices_are_left_to_the_compiler():
    rows = jax.NamedSharding(loopjax.make_mesh((3, 1, 1)), jax.P("data"))
    whole, spread = jax.device_put(X.copy()), jax.device_put(X, rows)
    with interpreter.interpreting():
        jax.jit(jnp.sin, donate_argnums=0)(whole)
        assert whole.is_deleted()
        assert jax.jit(lambda x: x + 1)(spread).sharding == rows
