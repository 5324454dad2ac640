"""What a function computes on made-up arrays, as a few numbers that any machine can compare.

Folders keep these numbers. Whatever changes them, here or in a caller, needs a new `VERSION`.
"""

import contextlib
import random
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from loopjax.layers.parameters import Parameters, named_parameters
from loopjax.parallel.mesh import make_mesh
from loopjax.runs.tracing import Traced

VERSION = 1

# For each result: its norm, two projections, and last how far rounding may move any of those.
Measures = dict[str, list[float]]
Summary = Float[Array, "3"]

# Shares of a result's norm. Rounding can switch a ReLU, and that makes a gradient jump.
TOLERANCE, GRADIENT_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-4, 3e-3, 3e-2
# Moving the weights by more than rounding would shows which results are chaotic, or near a tie.
NUDGE, MARGIN = 1e-5, 5
TINY = 1e-9
# Weights are also scaled by these, to reach an epsilon and a cap. Rounding then counts for more.
SCALES, SCALED_TOLERANCE, SCALED_TINY = (0.02, 8), 3e-3, 1e-4
PERIOD = 1021


class Unmeasurable(Exception):
    """The code works, but no numbers can stand for it."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """One device of this host and JAX's usual settings. Global generators are left as they were."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        device = jax.local_devices()[0]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with (
            jax.set_mesh(make_mesh((1, 1, 1), [device])),
            jax.default_matmul_precision("highest"),
            jax.default_prng_impl("threefry2x32"),
            jax.threefry_partitionable(True),
            jax.enable_x64(False),
            jax.debug_nans(False),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draws(name: str) -> np.random.RandomState:
    """NumPy promises that this generator's numbers never change."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def fixed_key(name: str) -> PRNGKeyArray:
    return jax.random.key(draws(name).randint(2**31))


def made_up_weights(shapes: Parameters, salt: str = "") -> dict[str, Any]:
    """None is near 0 or 1, where it could hide a term. Matrices are small enough to be stable."""

    def weight(name: str, like: Any) -> Any:
        source = draws(salt + name)
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.split(fixed_key(name), like.shape)
        if not jnp.issubdtype(like.dtype, jnp.inexact):
            return source.randint(2, size=like.shape).astype(like.dtype)
        values = source.uniform(0.3, 0.9, like.shape)
        if like.size > 1:
            values *= source.choice([-1, 1], like.shape)
        if like.ndim > 1 and name != "embedding":
            values /= np.sqrt(max(1, np.prod(like.shape[:-1])))
        return np.asarray(values, like.dtype)

    return {name: weight(name, like) for name, like in shapes.items()}


def _directions(name: str, size: int) -> Float[Array, "2 size"]:
    """They repeat, so that the program holds no large constant."""
    period = draws(name).uniform(-1.7, 1.7, (2, PERIOD)).astype(np.float32)
    return jnp.tile(period, (1, size // PERIOD + 1))[:, :size]


def summary(tree: PyTree) -> Summary:
    """Of all its arrays together. None gives zeros."""
    square, projections = jnp.zeros(()), jnp.zeros(2)
    for name, leaf in named_parameters(tree).items():
        x = jnp.ravel(leaf).astype(jnp.float32)
        square += x @ x
        projections += _directions(name, x.size) @ x
    return jnp.append(jnp.sqrt(jax.lax.stop_gradient(square)), projections)


def _with_gradient(
    function: Callable[..., dict[str, Summary]],
) -> Callable[..., dict[str, Summary]]:
    """Adds a gradient in which each result has an equal say, be it a loss of small weight."""

    def extended(weights: Parameters, *arguments: Any) -> dict[str, Summary]:
        def total(moving: Parameters) -> tuple[Array, dict[str, Summary]]:
            results = function(weights | moving, *arguments)
            return jnp.array([x[1] / (x[0] + TINY) for x in results.values()]).sum(), results

        gradient, results = jax.grad(total, has_aux=True)(_floats(weights))
        return results | {"gradient": summary(gradient)}

    return extended


def measure(
    function: Callable[..., dict[str, Summary]],
    shapes: Parameters,
    cases: Mapping[str, Sequence[Any]],
    *,
    gradient: bool = False,
) -> Measures:
    """Of `function(weights, *case)`. The cases share one compiled program."""
    weights, (first_label, first) = made_up_weights(shapes), next(iter(cases.items()))
    traced = Traced.of(function, weights, *first)
    if traced.constants() != Traced.of(function, weights, *first).constants():
        raise Unmeasurable("it computes something else each time that it is traced")
    if gradient:
        traced = Traced.of(_with_gradient(traced), weights, *first)
    # A logging callback must not be shown these arrays as if they were a batch of training.
    quiet, is_half = traced.without_callbacks(), traced.has_half_precision()
    compiled = jax.jit(quiet.__call__, compiler_options={"xla_backend_optimization_level": 0})

    def run(*arguments: Any) -> dict[str, np.ndarray]:
        return jax.device_get(compiled(*arguments))

    if not np.isfinite(list(run(weights, *first).values())).all():  # It may take roots or logs.
        weights |= {name: abs(x) for name, x in _floats(weights).items()}

    measures = {}

    def take(label: str, weights: dict, case: Sequence[Any], least: float, tiny: float) -> None:
        results, *nudged = (run(_nudged(weights, size), *case) for size in (0, NUDGE, -NUDGE))
        for name, values in results.items():
            share = max(least, GRADIENT_TOLERANCE) if name == "gradient" else least
            share = HALF_PRECISION_TOLERANCE if is_half else share
            spread = np.max([abs(other[name] - values) for other in nudged])
            if np.isfinite(tolerance := share * values[0] + MARGIN * spread + tiny):
                measures[f"{name} {label}"] = [float(f"{x:.7g}") for x in (*values, tolerance)]

    for label, case in cases.items():
        take(label, weights, case, TOLERANCE, TINY)
    for scale in SCALES:
        scaled = {name: np.asarray(scale * x, x.dtype) for name, x in _floats(weights).items()}
        label = f"{first_label} and scale {scale}"
        take(label, weights | scaled, first, SCALED_TOLERANCE, SCALED_TINY)
        measures.pop(f"gradient {label}", None)  # It may be of rounding alone.
    if not any(norm for norm, *_ in measures.values()):
        raise Unmeasurable("its results are not finite, or all zero")
    return measures


def differ(first: Measures, second: Measures) -> bool:
    """In any result that both have."""
    for name in first.keys() & second.keys():
        (*ours, our_tolerance), (*theirs, their_tolerance) = first[name], second[name]
        if np.abs(np.subtract(ours, theirs)).max() > max(our_tolerance, their_tolerance):
            return True
    return False


def _floats(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in weights.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def _nudged(weights: Mapping[str, Any], size: float) -> dict[str, Any]:
    def nudge(name: str, x: np.ndarray) -> np.ndarray:
        return np.asarray(x * (1 + size * draws(f"nudge {name}").uniform(-1, 1, x.shape)), x.dtype)

    return {**weights, **{name: nudge(name, x) for name, x in _floats(weights).items()}}
