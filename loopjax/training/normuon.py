"""NorMuon's step for a matrix, with Polar Express and cautious decay, as nanochat combines them."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from loopjax.layers.parameters import Parameters

Matrix = Float[Array, "*stack inputs outputs"]
Variance = Float[Array, "*stack #inputs #outputs"]

# Momentum rises from this to its setting, over this many steps.
FIRST_MOMENTUM, MOMENTUM_STEPS = 0.85, 300
# Each odd polynomial brings the singular values nearer to 1 (Amsel et al. 2025).
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
# The polynomials diverge above 1, so rounding must not take a singular value there.
MARGIN = 1.02


class NorMuonState(NamedTuple):
    step: Int[Array, ""]
    momentum: Parameters
    # The running mean square of the updates, for each channel of a matrix's longer side.
    variance: Parameters


def scale_by_normuon(
    momentum: float, b2: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    """The update at a rate of 1. It includes the weight decay, which falls to zero at `steps`."""

    def init(matrices: Parameters) -> NorMuonState:
        variance = optax.tree.zeros_like(jax.tree.map(_mean_square, matrices))
        return NorMuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(matrices), variance)

    def update(
        gradients: Parameters, state: NorMuonState, matrices: Parameters
    ) -> tuple[Parameters, NorMuonState]:
        risen = jnp.minimum(state.step / MOMENTUM_STEPS, 1)
        kept = FIRST_MOMENTUM + risen * (momentum - FIRST_MOMENTUM)
        means = optax.tree.update_moment(gradients, state.momentum, kept, 1)
        nesterov = optax.tree.update_moment(gradients, means, kept, 1)

        directions = jax.tree.map(_orthogonalised, nesterov)
        squares = jax.tree.map(_mean_square, directions)
        variance = optax.tree.update_moment(squares, state.variance, b2, 1)
        directions = jax.tree.map(_evened_out, directions, variance)

        decay = weight_decay * jnp.maximum(1 - state.step / steps, 0)
        updates = jax.tree.map(functools.partial(_with_decay, decay), directions, matrices)
        return updates, NorMuonState(state.step + 1, means, variance)

    return optax.GradientTransformation(init, update)


def _norm(x: Matrix) -> Float[Array, "*stack 1 1"]:
    return jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)


def _orthogonalised(x: Matrix) -> Matrix:
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalised(x.mT).mT  # The smaller of the two Gram matrices is cheaper.
    x = x / (MARGIN * _norm(x) + 1e-6)
    for linear, cubic, quintic in POLAR_EXPRESS:
        gram = x @ x.mT
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return x


def _mean_square(x: Matrix) -> Variance:
    inputs, outputs = x.shape[-2:]
    return jnp.square(x).mean(axis=-2 if outputs >= inputs else -1, keepdims=True)


def _evened_out(x: Matrix, variance: Variance) -> Matrix:
    """Each channel moves by as much as the others, and the whole by as much as before."""
    even = x / jnp.sqrt(jnp.maximum(variance, 1e-10))
    return even * _norm(x) / jnp.maximum(_norm(even), 1e-10)


def _with_decay(decay: Float[Array, ""], direction: Matrix, weights: Matrix) -> Matrix:
    """Cautious decay spares the weights that the update moves away from zero."""
    inputs, outputs = weights.shape[-2:]
    shrinking = jnp.where(direction * weights >= 0, weights, 0)
    return math.sqrt(max(1, outputs / inputs)) * (direction + decay * shrinking)
