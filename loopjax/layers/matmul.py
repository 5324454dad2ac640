"""Matrix products in the compute type."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from loopjax.backend import compute_dtype, free_row_shards, platform, precision, shard_first_axis


def matmul(subscripts: str, a: Array, b: Array, dtype: str, *, exact: bool = False) -> Array:
    """The rows of `a` times the matrix `b`, in the compute type, returned in float32 if `exact`.

    Casting here, inside the loop body, keeps the sum of a shared weight's gradients in float32.
    """
    kind = compute_dtype(dtype)
    multiply, rows = float32_einsum if exact else _einsum, a.astype(kind)
    if platform() != "tpu":  # Given more axes, these transpose `a` for the gradient of `b`.
        rows = rows.reshape(-1, a.shape[-1])
    if b.dtype != kind and a.ndim > 1 and free_row_shards(len(a)) > 1:
        result = _on_split_rows(multiply, subscripts, rows, b)
    else:
        result = multiply(subscripts, rows, b.astype(kind))
    return result.reshape(*a.shape[:-1], result.shape[-1])


def grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    stack: Float[Array, "groups inputs outputs"],
    group: Int[Array, " tiles"],
    dtype: str,
) -> Float[Array, "tiles size outputs"]:
    """Each tile times the matrix of its group. The groups are in rising order."""
    kind = compute_dtype(dtype)
    if platform() != "tpu":  # There XLA's ragged product multiplies every row by every matrix.
        return _einsum("tri,tio->tro", x.astype(kind), _rows_of(kind, stack, group))
    sizes = x.shape[1] * (group[:, None] == jnp.arange(len(stack))).sum(0)
    rows = jax.lax.collapse(x, 0, 2).astype(kind)
    y = jax.lax.ragged_dot(rows, stack.astype(kind), sizes, precision(kind), kind)
    return y.reshape(*x.shape[:2], -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rows_of(kind: jnp.dtype, stack: Array, index: Array) -> Array:
    return stack[index].astype(kind)


@_rows_of.defjvp
def _rows_tangent(
    kind: jnp.dtype, operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Transposed, this sums the gradients of one matrix's tiles in float32."""
    stack, index = operands
    return _rows_of(kind, stack, index), tangents[0].astype(jnp.float32)[index].astype(kind)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _on_split_rows(multiply: Callable, subscripts: str, a: Array, b: Array) -> Array:
    """For rows that the compiler shares out. It would sum devices' gradients in the type of `a`."""
    return multiply(subscripts, a, b.astype(a.dtype))


@functools.partial(_on_split_rows.defjvp, symbolic_zeros=True)
def _tangent_by_device(
    multiply: Callable,
    subscripts: str,
    operands: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Each device casts a copy of its own, so the copies' gradients meet in the type of `b`."""
    (a, b), (da, db), parts = operands, tangents, []
    cast = b.astype(a.dtype)  # Once, since each cast is gathered.
    if not isinstance(da, SymbolicZero):
        parts.append(_einsum(subscripts, da, cast))
    if not isinstance(db, SymbolicZero):
        shards = free_row_shards(len(a))
        copies = shard_first_axis(jnp.broadcast_to(db, (shards, *db.shape))).astype(a.dtype)
        own_rows = a.reshape(shards, -1, *a.shape[1:])
        each = jax.vmap(functools.partial(_einsum, subscripts))(own_rows, copies)
        parts.append(jax.lax.collapse(each, 0, 2))
    result = multiply(subscripts, a, cast)
    return result, functools.reduce(jnp.add, parts).astype(result.dtype)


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


@jax.custom_jvp
def only_cast(weights: Array, cast: Array) -> Array:
    """`already_cast` for first derivatives alone, which then need no value of `weights` at all."""
    return cast


only_cast.defjvp(lambda operands, tangents: (operands[1], tangents[0].astype(operands[1].dtype)))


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
