"""Reads the collectives of a compiled program from its text: what, among whom, and how often."""

import math
import re
from typing import NamedTuple

import numpy as np

from loopjax.parallel.hlo import Instruction, Program, arrays_of, numbers
from loopjax.recurrence.expected import UNDRAWN, Expected

_KINDS = "all-gather|all-reduce|reduce-scatter|collective-permute|all-to-all"
_IOTA = r"\[(?P<dims>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?"


class Collective(NamedTuple):
    kind: str
    # The shapes and the bytes of its arrays on one device.
    shapes: list[tuple[int, ...]]
    size: float
    # Devices that take part together, by their places in the flattened mesh.
    groups: list[list[int]]
    # The `op_name` of each `while` that it is inside.
    loops: tuple[str, ...]
    # As for an `Instruction`.
    is_looped: bool
    runs: float

    @property
    def sent_bytes(self) -> float:
        """What one device sends in all its runs, if data passes round a ring."""
        if self.kind == "collective-permute":
            return self.runs * self.size
        members = len(self.groups[0])
        passes = {"all-reduce": 2, "reduce-scatter": members}.get(self.kind, 1)
        return self.runs * passes * self.size * (members - 1) / members


def is_collective(each: Instruction) -> bool:
    return bool(re.fullmatch(rf"({_KINDS})(-start|-done)?", each.operation))


def read_collectives(hlo: str, devices: int, expected: Expected = UNDRAWN) -> list[Collective]:
    """Every collective, with the mean number of times that one call of the program runs it."""
    program = Program(hlo)
    # A TPU overlaps a collective with other work by repeating it in a chain of fusions.
    chained = any(
        "AsyncCollectiveStart" in body and re.search(rf" ({_KINDS})\(", body)
        for body in program.bodies.values()
    )

    def is_repeat(name: str) -> bool:
        done = "AsyncCollectiveDone" in program.bodies[name]
        return chained and (name.startswith("async_collective_") or done)

    found = []
    for each in program.instructions(expected, skip=is_repeat):
        if is_collective(each) and not each.operation.endswith("-done"):
            kind, arrays = _payload(each.operation, each.result)
            size: float = sum(bits * math.prod(shape) / 8 for bits, shape in arrays)
            shapes, groups = [shape for _, shape in arrays], _groups(each.rest, devices)
            # The TPU's reduce-scatter is a fusion of an all-reduce and a slice.
            if kind == "all-reduce" and each.computation.startswith("all-reduce-scatter"):
                kind, size = "reduce-scatter", size / len(groups[0])
            where = each.loops, each.is_looped
            found.append(Collective(kind, shapes, size, groups, *where, each.runs))
    return found


def _payload(operation: str, result: str) -> tuple[str, list[tuple[int, tuple[int, ...]]]]:
    """The kind of collective, and the bits of an element and the shape of each array it gives."""
    arrays = arrays_of(result)
    # An all-reduce has two forms, and the older one gives only its results.
    is_bare = operation == "all-reduce-start" and not result.startswith("((")
    if operation.endswith("-start") and not is_bare:
        # These give their operands, then their results, then scalars of their own.
        arrays = [array for array in arrays if array[1]]
        arrays = arrays[len(arrays) // 2 :]
    return operation.removesuffix("-start"), arrays


def _groups(attributes: str, devices: int) -> list[list[int]]:
    """Groups are printed as lists, as a transposed range, or as axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return [numbers(group) for group in listed[1].split("},")]
    if iota := re.search(rf"replica_groups=\[(?P<count>\d+),\d+\]<={_IOTA}", attributes):
        return _transposed_range(iota).reshape(int(iota["count"]), -1).tolist()
    mesh = re.search(
        r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{([^:}]*)\}", attributes
    )
    if not mesh:
        return [list(range(devices))]
    sizes = {axis: int(size) for axis, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
    ids = np.arange(math.prod(sizes.values()))
    if mesh[2]:
        iota = re.fullmatch(_IOTA, mesh[2])
        ids = _transposed_range(iota) if iota else np.array(numbers(mesh[2]))
    along = re.findall(r"'(\w+)'", mesh[3])
    order = [list(sizes).index(axis) for axis in (*(a for a in sizes if a not in along), *along)]
    members = math.prod(sizes[axis] for axis in along)
    return ids.reshape(*sizes.values()).transpose(order).reshape(-1, members).tolist()


def _transposed_range(iota: re.Match) -> np.ndarray:
    dims = numbers(iota["dims"])
    ids = np.arange(math.prod(dims)).reshape(dims)
    return (ids.transpose(numbers(iota["order"])) if iota["order"] else ids).ravel()
