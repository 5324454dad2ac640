"""The bytes that one kernel of a compiled program reads from a device's memory and writes to it."""

import collections
import math
import re

from loopjax.parallel.hlo import Instruction, Program, arrays_of, called

_SLICES = ("slice", "dynamic-slice", "gather")
# These change their first operand in place. The number is the place of the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
# An array that a TPU keeps in the memory of its core, as in f32[8,128]{1,0:T(8,128)S(1)}.
_ON_CORE = re.compile(r"\w+\[[\d,]*\]\{[^}]*T\([^}]*S\(\d+\)[^}]*\}")
# What a library's call gives last, if it asks for working space.
_WORKING_SPACE = re.compile(r", (?:/\*.*?\*/)?[su]8\[\d+\]\S*\)$")


def bytes_of(kernel: Instruction, program: Program) -> float:
    """Each operand is read once, as far as it is needed, and each result is written once."""
    if kernel.operation.endswith("-done"):  # The end of a copy that ran in the background.
        return 2 * _size(kernel.result)
    shares = _operand_shares(kernel, 1, program)
    read = sum(x * _size(kind) for x, kind in zip(shares, kernel.operand_types, strict=True))
    if body := called("calls", kernel.rest):
        lines = program.lines(body[0])
        return read + _written(lines[-1].name, {line.name: line for line in lines})
    if kernel.operation in _UPDATES:
        return read + _size(kernel.operand_types[_UPDATES[kernel.operation]])
    return read + _size(_WORKING_SPACE.sub("", kernel.result))


def _operand_shares(each: Instruction, share: float, program: Program) -> list[float]:
    """How much of each operand it takes to compute that `share` of the result."""
    if body := called("calls", each.rest):
        return _parameter_shares(program.lines(body[0]), share, program)
    count = _count(each.result)
    # An operand of the result's size is taken to be mapped to it, one element to each.
    shares = [share if _count(kind) == count else 1.0 for kind in each.operand_types]
    if each.operation in _SLICES:
        shares[0] = min(1, share * count / max(1, _count(each.operand_types[0])))
    elif each.operation in _UPDATES:
        shares[0] = 0
    return shares


def _parameter_shares(lines: list[Instruction], share: float, program: Program) -> list[float]:
    """Follows what is needed from a fusion's result back to its parameters."""
    needed = collections.defaultdict(float, {lines[-1].name: share})
    for line in reversed(lines):
        parts = _operand_shares(line, needed[line.name], program)
        for operand, part in zip(line.operands, parts, strict=True):
            needed[operand] = min(1, needed[operand] + part)
    parameters = [line for line in lines if line.operation == "parameter"]
    parameters.sort(key=lambda line: int(line.rest.partition(")")[0]))
    return [needed[line.name] for line in parameters]


def _written(name: str, lines: dict[str, Instruction], in_place: bool = False) -> float:
    """For a fusion's result. An update in place of a parameter writes only its new values."""
    line = lines[name]
    if line.operation in ("tuple", "bitcast"):
        return sum(_written(operand, lines, in_place) for operand in line.operands)
    if line.operation in _UPDATES:
        new = _size(line.operand_types[_UPDATES[line.operation]])
        return min(_size(line.result), new + _written(line.operands[0], lines, True))
    return 0 if in_place and line.operation == "parameter" else _size(line.result)


def _count(kind: str) -> int:
    return sum(math.prod(shape) for _, shape in arrays_of(kind))


def _size(kind: str) -> float:
    return sum(bits * math.prod(shape) / 8 for bits, shape in arrays_of(_ON_CORE.sub("", kind)))
