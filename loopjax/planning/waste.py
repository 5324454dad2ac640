"""Finds, in a program compiled for a GPU, work that it should not be doing."""

import math
import re
from collections.abc import Sequence

from loopjax.model.jaxpr_flops import CUDNN_MATMULS
from loopjax.parallel.hlo import Instruction, Program, arrays_of, called, numbers
from loopjax.recurrence.loop import SCOPE

# These name an array, or hand it on, and write nothing.
_FREE = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call")
_IN_PLACE = re.compile(r" (scatter|dynamic-update-slice)\(")
_SCORES = re.compile(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]')
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions": ?\[)([^\]}]*)')


def _is_matmul(each: Instruction) -> bool:
    return each.operation == "dot" or 'custom_call_target="__cublas' in each.rest


def _operands(each: Instruction) -> list[str]:
    return re.findall(r"%([\w.\-]+)", each.rest)[:2]


def compiled_flops(hlo: str, devices: int, shares: Sequence[float] = ()) -> int | None:
    """Of matmuls and fused attention, with whatever the compiler repeats.

    None if there is a convolution, or a call whose sizes are not printed as they are known to be.
    """
    instructions = list(Program(hlo).instructions(shares))
    types = {each.name: each.result for each in instructions}

    def flops(each: Instruction) -> float:
        if '"__cudnn$conv' in each.rest or each.operation == "convolution":
            return math.nan
        is_attention = 'custom_call_target="__cudnn$fmha' in each.rest
        if not (is_attention or _is_matmul(each)):
            return 0
        _, first = arrays_of(types[_operands(each)[0]])[0]
        if not (found := (_SCORES if is_attention else _CONTRACTED).search(each.rest)):
            return math.nan
        if is_attention:
            way = "bwd" if re.search(r"fmha\w*Backward", each.rest) else "fwd"
            matmuls = CUDNN_MATMULS[f"dot_product_attention_{way}"]
            half = matmuls * math.prod(numbers(found[1])) * first[-1]
            return 2 * half if re.search(r'"mask_type":"(NO_MASK|PADDING)"', each.rest) else half
        terms = math.prod(first[axis] for axis in numbers(found[1]))
        return 2 * math.prod(arrays_of(each.result)[0][1]) * terms

    total = sum(each.runs * flops(each) for each in instructions)
    return None if math.isnan(total) else round(devices * total)


def float32_matmuls_in_loop(hlo: str) -> int:
    """Those with a float32 operand, which tensor cores take at a fraction of their rate."""
    instructions = list(Program(hlo).instructions())
    types = {each.name: each.result for each in instructions}

    def is_float32_matmul(each: Instruction) -> bool:
        return _is_matmul(each) and any(types[name].startswith("f32") for name in _operands(each))

    looped = (each for each in instructions if any(SCOPE in name for name in each.loops))
    return sum(map(is_float32_matmul, looped))


def copies(hlo: str, slot: tuple[int, ...]) -> int:
    """Instructions that write out a `slot` of the cache, or several, other than in place."""
    program = Program(hlo)

    def holds_slots(shape: tuple[int, ...]) -> bool:
        # Axes may have been merged, split or put in another order. A weight has only two.
        return math.prod(shape) % math.prod(slot) == 0 and len(shape) > 2 and slot[-1] in shape

    def is_copy(each: Instruction) -> bool:
        if each.fused or each.operation in _FREE:
            return False
        bodies = [f" {each.operation}(", *(program.bodies[n] for n in called("calls", each.rest))]
        in_place = any(map(_IN_PLACE.search, bodies))
        return not in_place and any(holds_slots(shape) for _, shape in arrays_of(each.result))

    return sum(map(is_copy, program.instructions()))
