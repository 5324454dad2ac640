import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopjax.model.jaxpr_flops import count_flops

X, EXPERTS, SIZES = np.ones((8, 4), "f"), np.ones((3, 4, 4), "f"), np.array([5, 0, 3], "i")
PRODUCT = 2 * 8 * 4 * 4


def dense(x, experts):
    return x @ experts[0]


def ragged(x, experts):
    return jax.lax.ragged_dot(x, experts, SIZES)


def until_settled(x, experts):
    def step(carry):
        return carry[0] + 1, dense(carry[1], experts)

    return jax.lax.while_loop(lambda c: (c[1].sum() > 0.5) & (c[0] < 5), step, (0, x))[1]


def root(x, experts):
    return jax.lax.custom_root(
        lambda y: dense(y, experts) - x, x, lambda f, y: f(y), lambda _, y: y
    )


def linear_solve(x, experts):
    return jax.lax.custom_linear_solve(
        lambda y: dense(y, experts), x, lambda matvec, y: matvec(y), symmetric=True
    )


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (ragged, 1),
        (jax.value_and_grad(lambda *x: ragged(*x).sum(), (0, 1)), 3),
        (until_settled, 5),
        (root, 1),
        (linear_solve, 1),
        (lambda x, experts: jax.scipy.linalg.solve_triangular(experts[0], x.T), 0.5),
        (lambda x, experts: jnp.einsum("td,edh->teh", x, experts), 3),
    ],
)
def test_each_kind_of_product_is_counted(function, products):
    assert count_flops(jax.make_jaxpr(function)(X, EXPERTS)) == products * PRODUCT
