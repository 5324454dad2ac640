"""Walks the text of a compiled program, through its calls, branches and loops."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from loopjax.model.jaxpr_flops import branch_weights

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    # Its type as printed, its operation, and all that follows: operands and attributes.
    result: str
    operation: str
    rest: str
    computation: str
    # The `op_name` of each `while` that it is inside.
    loops: tuple[str, ...]
    # The mean number of times that one call of the program runs it.
    runs: float
    # Inside a fusion, a result is not written to memory unless it is the fusion's own.
    fused: bool


class Program:
    def __init__(self, hlo: str) -> None:
        found = _COMPUTATION.findall(hlo)
        self.bodies: dict[str, str] = {name: body for _, name, body in found}
        self._entries = [name for entry, name, _ in found if entry]

    def instructions(
        self, shares: Sequence[float] = (), skip: Callable[[str], bool] = lambda name: False
    ) -> Iterator[Instruction]:
        """`shares` is as for `branch_weights`. Computations that are to `skip` are not entered."""

        def visit(name: str, loops: tuple[str, ...], runs: float, fused: bool) -> Iterator:
            for line in () if skip(name) else _INSTRUCTION.findall(self.bodies[name]):
                *_, operation, rest = line
                yield Instruction._make((*line, name, loops, runs, fused))
                if operation == "while":
                    [inner], test = called("body", rest), called("condition", rest)[0]
                    label = "".join(re.findall(r'op_name="([^"]*)"', rest))
                    trips = _trips(rest, self.bodies.get(test, ""))
                    yield from visit(inner, (*loops, label), runs * trips, fused)
                elif operation == "conditional":
                    branches = called("branch_computations", rest) or [
                        *called("false_computation", rest),
                        *called("true_computation", rest),
                    ]
                    weights = branch_weights(len(branches), shares)
                    for branch, weight in zip(branches, weights, strict=True):
                        yield from visit(branch, loops, runs * weight, fused)
                elif operation not in ("async-update", "async-done"):
                    for inner in called("to_apply" if operation == "call" else "calls", rest):
                        yield from visit(inner, loops, runs, fused or operation == "fusion")

        for entry in self._entries:
            yield from visit(entry, (), 1.0, False)


def arrays_of(result: str) -> list[tuple[int, tuple[int, ...]]]:
    """The bits of an element, and the shape, of each array in a type."""
    return [(int(bits or 8), tuple(numbers(dims))) for bits, dims in _ARRAY.findall(result)]


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def called(attribute: str, text: str) -> list[str]:
    match = re.search(rf"\b{attribute}=(\{{[^}}]*\}}|%[\w.\-]+)", text)
    return re.findall(r"%([\w.\-]+)", match[1]) if match else []


def _trips(attributes: str, condition: str) -> int:
    """As annotated, or else the constant that a scan's counter is compared with, or else 1."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
        return int(known[1])
    bounds = re.findall(r"= [su]32\[\]\S* constant\((\d+)\)", condition)
    return int(bounds[0]) if len(bounds) == 1 else 1
