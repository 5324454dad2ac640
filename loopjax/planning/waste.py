"""Finds, in a program compiled for a GPU, work that it should not be doing."""

import math
import re

from loopjax.parallel.hlo import HANDS_ON, Instruction, Program, arrays_of, called
from loopjax.planning.kernel_flops import flops_of, is_matmul
from loopjax.recurrence.expected import UNDRAWN, Expected

_IN_PLACE = re.compile(r" (scatter|dynamic-update-slice)\(")


def compiled_flops(hlo: str, devices: int, expected: Expected = UNDRAWN) -> int | None:
    """Of matmuls, convolutions and fused attention, with whatever the compiler repeats.

    None if there is a call whose sizes are not printed as they are known to be.
    """
    total = sum(each.runs * flops_of(each) for each in Program(hlo).instructions(expected))
    return None if math.isnan(total) else round(devices * total)


def float32_matmuls_in_loop(hlo: str) -> int:
    """Those with a float32 operand, which tensor cores take at a fraction of their rate."""
    matmuls = (each for each in Program(hlo).instructions() if is_matmul(each) and each.is_looped)
    return sum(any(kind.startswith("f32") for kind in each.operand_types[:2]) for each in matmuls)


def copies(hlo: str, slot: tuple[int, ...]) -> int:
    """Instructions that write out a `slot` of the cache, or several, other than in place."""
    program = Program(hlo)

    def holds_slots(shape: tuple[int, ...]) -> bool:
        # Axes may have been merged, split or put in another order. A weight has only two.
        return math.prod(shape) % math.prod(slot) == 0 and len(shape) > 2 and slot[-1] in shape

    def is_copy(each: Instruction) -> bool:
        if each.fused or each.operation in HANDS_ON:
            return False
        bodies = [f" {each.operation}(", *(program.bodies[n] for n in called("calls", each.rest))]
        in_place = any(map(_IN_PLACE.search, bodies))
        return not in_place and any(holds_slots(shape) for _, shape in arrays_of(each.result))

    return sum(map(is_copy, program.instructions()))
