"""Matrix products in the compute type."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from loopjax.backend import as_matrix, compute_dtype, precision


def matmul(subscripts: str, a: Array, b: Array, dtype: str, *, exact: bool = False) -> Array:
    """The rows of `a` times the matrix `b`, in the compute type, returned in float32 if `exact`.

    Casting here, inside the loop body, keeps the sum of a shared weight's gradients in float32.
    """
    kind = compute_dtype(dtype)
    multiply = float32_einsum if exact else _einsum
    result = multiply(subscripts, as_matrix(a).astype(kind), b.astype(kind))
    return result.reshape(*a.shape[:-1], result.shape[-1])


@jax.custom_jvp
def already_cast(weights: Array, cast: Array) -> Array:
    """`weights.astype(cast.dtype)`, in a loop before which that `cast` was made.

    The gradient goes to `weights`, so the loop sums it in their type and not in that of `cast`.
    """
    return cast


@already_cast.defjvp
def _cast_tangent(
    operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (weights, cast), (tangent, _) = operands, tangents
    return already_cast(weights, cast), tangent.astype(cast.dtype)


def float32_einsum(subscripts: str, a: Array, b: Array) -> Array:
    return _einsum(subscripts, a, b) if a.dtype == jnp.float32 else _widened(subscripts, a, b)


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    exactness = precision(a.dtype)
    return jnp.einsum(subscripts, a, b, precision=exactness, preferred_element_type=a.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widened(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


@functools.partial(_widened.defjvp, symbolic_zeros=True)
def _narrow_tangent(
    subscripts: str, operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """JAX's own rule would multiply by a float32 cotangent, which tensor cores do far slower."""
    (a, b), (da, db) = operands, tangents
    moving = [pair for pair, d in (((da, b), da), ((a, db), db)) if not isinstance(d, SymbolicZero)]
    tangent = functools.reduce(jnp.add, (_einsum(subscripts, *pair) for pair in moving))
    return _widened(subscripts, a, b), tangent.astype(jnp.float32)
