"""Counts the FLOPs of a traced function. XLA's own count sees a loop's body once."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var, jaxpr_as_fun, jaxprs_in_params

from loopjax.layers.dispatch import FILLED
from loopjax.layers.fused_attention import EVERY_TILE
from loopjax.recurrence.expected import UNDRAWN, Expected

# The backward kernel computes the scores again.
CUDNN_MATMULS = {"dot_product_attention_fwd": 2, "dot_product_attention_bwd": 5}


def count_flops(jaxpr: Any, expected: Expected = UNDRAWN) -> float:
    """Those of matrix products and convolutions, over all devices, recomputation included."""
    if jaxpr.is_high:  # A primitive such as `custom_root` shows its work only when it is expanded.
        jaxpr = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals).lojax.jaxpr
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    needed = {value for value in jaxpr.outvars if isinstance(value, Var)}
    total = 0.0
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(value for value in equation.invars if isinstance(value, Var))
            total += _filled_share(equation) * _equation_flops(equation, expected)
    return total


def _filled_share(equation: Any) -> float:
    """Experts count for the tokens that are routed to them, and not for their tiles' padding."""
    found = re.search(rf"{FILLED}([\d.]+)", str(equation.source_info.name_stack))
    return float(found[1]) if found else 1.0


def _equation_flops(equation: Any, expected: Expected) -> float:
    name, options = equation.primitive.name, equation.params
    if name in ("dot_general", "scaled_dot"):
        return _product_flops(equation, options["dimension_numbers"])
    if name == "ragged_dot_general":  # Each row meets one group's matrix.
        ragged = options["ragged_dot_dimension_numbers"]
        return _product_flops(equation, ragged.dot_dimension_numbers, ragged.rhs_group_dimensions)
    if name == "scaled_matmul_wrapper":
        return _product_flops(equation, (((2,), (2,)), ((0,), (0,))))
    if name == "triangular_solve":
        triangle, solved = (operand.aval for operand in equation.invars)
        return solved.size * triangle.shape[-1]
    if name == "conv_general_dilated":
        kernel, output_axis = equation.invars[1].aval, options["dimension_numbers"].rhs_spec[0]
        terms = kernel.size / kernel.shape[output_axis] / math.prod(options["lhs_dilation"])
        return 2 * equation.outvars[0].aval.size * terms
    if name.startswith(tuple(CUDNN_MATMULS)):
        query, key = (operand.aval for operand in equation.invars[:2])
        half = CUDNN_MATMULS[name.removesuffix("_wrapper")] * query.size * key.shape[1]
        if window := options.get("sliding_window_length"):
            half *= within_window(window, key.shape[1])
        return half if "CAUSAL" in options["mask_type"].name else 2 * half
    if name == "cond":
        costs = [count_flops(branch, expected) for branch in options["branches"]]
        return float(np.dot(expected.branch_weights(len(costs)), costs))
    if name == "custom_linear_solve":  # Its other programs are for differentiating.
        return count_flops(options["jaxprs"].solve, expected)

    repeats: float = 1
    if name == "scan":
        repeats = options["length"]
    elif name == "while":
        repeats = _most_trips(equation) or expected.trips(str(equation.source_info.name_stack))
    elif name == "shard_map":
        manual = options.get("newly_manual_axes") or options["manual_axes"]
        repeats = math.prod(options["mesh"].shape[axis] for axis in manual)
    elif name == "pallas_call":  # a causal kernel's branches skip about half of its tiles
        grid = options["grid_mapping"].grid
        if options["cost_estimate"] and not all(isinstance(size, int) for size in grid):
            return options["cost_estimate"].flops
        repeats, expected = math.prod(size for size in grid if isinstance(size, int)), UNDRAWN
    elif EVERY_TILE in str(equation.source_info.name_stack):  # The kernels in this call skip none.
        repeats = 2
    return repeats * sum(count_flops(inner, expected) for inner in jaxprs_in_params(options))


def within_window(window: int, length: int) -> float:
    """The share of a causal row's scores that a window keeps."""
    return 1 - (1 - min(1, window / length)) ** 2


def _product_flops(equation: Any, dimensions: Any, groups: Sequence[int] = ()) -> float:
    left, right = (operand.aval for operand in equation.invars[:2])
    (_, contracted), (_, batch) = dimensions
    shared = math.prod(right.shape[axis] for axis in (*contracted, *batch, *groups))
    return 2 * left.size * (right.size // max(1, shared))


def _most_trips(loop: Any) -> int | None:
    """The constant that a while loop counts up to from 0, if it has one."""
    for test in loop.params["cond_jaxpr"].eqns:
        if test.primitive.name not in ("lt", "le"):
            continue
        if (
            isinstance(bound := test.invars[1], Literal)
            and np.asarray(bound.val).dtype.kind in "iu"
        ):
            return max(1, int(bound.val) + (test.primitive.name == "le"))
    return None
