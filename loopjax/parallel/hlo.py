"""Walks the text of a compiled program, through its calls, branches and loops."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loopjax.recurrence.expected import UNDRAWN, Expected
from loopjax.recurrence.loop import SCOPE

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_END_OF_OPERANDS = re.compile(r"\)(?:, |$)")
# These name an array, or hand it on, and run no kernel of their own.
HANDS_ON = frozenset(
    ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")
) | {"add-dependency", "partition-id", "while", "conditional", "call", "async-start", "async-done"}


class Instruction(NamedTuple):
    name: str
    # Its type as printed, its operation, and all that follows: operands and attributes.
    result: str
    operation: str
    rest: str
    computation: str
    # The names of its operands, and their types.
    operands: list[str]
    operand_types: list[str]
    # The `label` of each `while` that it is inside.
    loops: tuple[str, ...] = ()
    # The mean number of times that one call of the program runs it.
    runs: float = 1.0
    # Inside a fusion, a result is not written to memory unless it is the fusion's own.
    fused: bool = False

    @property
    def label(self) -> str:
        """The scopes and transformations under which JAX traced it."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.rest))

    @property
    def is_looped(self) -> bool:
        """Whether it is part of an iteration of `loopjax.loop`, which may have been unrolled."""
        _, scope, within = self.label.partition(SCOPE)
        # What the compiler puts before or after a `while` has its label, or one from inside.
        is_unrolled = bool(scope) and "while" not in within
        return is_unrolled or any(SCOPE in label for label in self.loops)


class Program:
    def __init__(self, hlo: str) -> None:
        found = _COMPUTATION.findall(hlo)
        self.bodies: dict[str, str] = {name: body for _, name, body in found}
        self._entries = [name for entry, name, _ in found if entry]

    def lines(self, computation: str) -> list[Instruction]:
        """A computation's own instructions. Each comes after its operands."""
        found = _INSTRUCTION.findall(self.bodies[computation])
        types, lines = {name: result for name, result, *_ in found}, []
        for name, result, operation, rest in found:
            operands = re.findall(r"%([\w.\-]+)", _END_OF_OPERANDS.split(rest, 1)[0])
            kinds = [types.get(operand, "") for operand in operands]
            lines.append(Instruction(name, result, operation, rest, computation, operands, kinds))
        return lines

    def instructions(
        self, expected: Expected = UNDRAWN, skip: Callable[[str], bool] = lambda name: False
    ) -> Iterator[Instruction]:
        """Computations that are to `skip` are not entered."""

        def visit(name: str, loops: tuple[str, ...], runs: float, fused: bool) -> Iterator:
            for line in () if skip(name) else self.lines(name):
                operation, rest = line.operation, line.rest
                yield line._replace(loops=loops, runs=runs, fused=fused)
                if operation == "while":
                    [inner], trips = called("body", rest), self._trips(line, expected)
                    yield from visit(inner, (*loops, line.label), runs * trips, fused)
                elif operation == "conditional":
                    branches = called("branch_computations", rest) or [
                        *called("false_computation", rest),
                        *called("true_computation", rest),
                    ]
                    weights = expected.branch_weights(len(branches))
                    for branch, weight in zip(branches, weights, strict=True):
                        yield from visit(branch, loops, runs * weight, fused)
                elif not operation.endswith(("-update", "-done")):
                    for inner in called("to_apply" if operation == "call" else "calls", rest):
                        yield from visit(inner, loops, runs, fused or "fusion" in operation)

        for entry in self._entries:
            yield from visit(entry, (), 1.0, False)

    def _trips(self, loop: Instruction, expected: Expected) -> float:
        """As annotated, or the constant that a scan's counter rises to, or else as expected."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        condition = self.bodies.get(called("condition", loop.rest)[0], "")
        bounds = re.findall(r"= [su]32\[\]\S* constant\((\d+)\)", condition)
        if len(bounds) == 1 and int(bounds[0]) > 1:
            return int(bounds[0])
        return expected.trips(loop.label)


def arrays_of(result: str) -> list[tuple[int, tuple[int, ...]]]:
    """The bits of an element, and the shape, of each array in a type."""
    return [(int(bits or 8), tuple(numbers(dims))) for bits, dims in _ARRAY.findall(result)]


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def called(attribute: str, text: str) -> list[str]:
    match = re.search(rf"\b{attribute}=(\{{[^}}]*\}}|%[\w.\-]+)", text)
    return re.findall(r"%([\w.\-]+)", match[1]) if match else []
