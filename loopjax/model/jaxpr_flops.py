"""Counts the FLOPs of a traced function. XLA's own count sees a loop's body once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var, jaxprs_in_params

# The backward kernel computes the scores again.
CUDNN_MATMULS = {"dot_product_attention_fwd": 2, "dot_product_attention_bwd": 5}


def branch_weights(branches: int, shares: Sequence[float]) -> Sequence[float]:
    """`shares` for a conditional with as many branches. Any other's are taken as equally likely."""
    return shares if len(shares) == branches else [1 / branches] * branches


def count_flops(jaxpr: Any, shares: Sequence[float] = ()) -> float:
    """Those of matrix products and convolutions, over all devices, recomputation included."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    needed = {value for value in jaxpr.outvars if isinstance(value, Var)}
    total = 0.0
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(value for value in equation.invars if isinstance(value, Var))
            total += _equation_flops(equation, shares)
    return total


def _equation_flops(equation: Any, shares: Sequence[float]) -> float:
    name, options = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = options["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * equation.outvars[0].aval.size * terms
    if name == "conv_general_dilated":
        kernel, output_axis = equation.invars[1].aval, options["dimension_numbers"].rhs_spec[0]
        terms = kernel.size / kernel.shape[output_axis] / math.prod(options["lhs_dilation"])
        return 2 * equation.outvars[0].aval.size * terms
    if name.startswith(tuple(CUDNN_MATMULS)):  # causal, so at half
        query, key = (operand.aval for operand in equation.invars[:2])
        return CUDNN_MATMULS[name.removesuffix("_wrapper")] * query.size * key.shape[1]
    if name == "cond":
        costs = [count_flops(branch, shares) for branch in options["branches"]]
        return float(np.dot(branch_weights(len(costs), shares), costs))

    repeats = 1
    if name == "scan":
        repeats = options["length"]
    elif name == "shard_map":
        manual = options.get("newly_manual_axes") or options["manual_axes"]
        repeats = math.prod(options["mesh"].shape[axis] for axis in manual)
    elif name == "pallas_call":  # a causal kernel's branches skip about half of its tiles
        grid = options["grid_mapping"].grid
        repeats, shares = math.prod(size for size in grid if isinstance(size, int)), ()
    return repeats * sum(count_flops(inner, shares) for inner in jaxprs_in_params(options))
