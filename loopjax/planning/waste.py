"""Finds, in a program compiled for a GPU, work that it should not be doing."""

import math
import re

from loopjax.parallel.hlo import Instruction, Program, arrays_of, called
from loopjax.recurrence.loop import SCOPE

# These name an array, or hand it on, and write nothing.
_FREE = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call")
_IN_PLACE = re.compile(r" (scatter|dynamic-update-slice)\(")


def float32_matmuls_in_loop(hlo: str) -> int:
    """Those with a float32 operand, which tensor cores take at a fraction of their rate."""
    instructions = list(Program(hlo).instructions())
    types = {each.name: each.result for each in instructions}

    def is_float32_matmul(each: Instruction) -> bool:
        if each.operation != "dot" and 'custom_call_target="__cublas' not in each.rest:
            return False
        operands = re.findall(r"%([\w.\-]+)", each.rest)[:2]
        return any(types[name].startswith("f32") for name in operands)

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
