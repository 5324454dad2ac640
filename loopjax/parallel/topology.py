"""TPU slices by the names that Cloud gives them, and groups of GPUs."""

import math
import re
from typing import NamedTuple

from loopjax.errors import UserError, require
from loopjax.parallel.chips import GPUS, TPUS, Chip

_FLAT = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_SOLID = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
_LARGE = f"{_SOLID} 16x16x16 16x16x24"
GRIDS = {"v4": _SOLID, "v5e": _FLAT, "v5p": _LARGE, "v6e": _FLAT, "tpu7x": _LARGE}
GPUS_A_HOST, MOST_DEVICES = 8, 2**16


class Topology(NamedTuple):
    generation: str
    # A TPU slice's chips along each axis, or HOSTSxGPUS.
    grid: str
    slices: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.generation in GPUS

    @property
    def chip(self) -> Chip:
        return (TPUS | GPUS)[self.generation]

    @property
    def chips(self) -> int:
        """As JAX counts devices."""
        each = 2 if self.generation == "tpu7x" else 1
        return each * self.slices * math.prod(map(int, self.grid.split("x")))


def find_topology(name: str) -> Topology:
    """`v5e-256`, whose number counts cores, or `h100-8`. `4x` in front gives slices or hosts."""
    spelt = str(name).lower().replace("v5litepod", "v5e")
    match = re.fullmatch(r"(?:([1-9]\d{0,8})x)?(\w+)-([1-9]\d{0,8})", spelt)
    if not match or match[2] not in GRIDS | GPUS:
        raise UserError(
            f"Unknown topology '{name}'. Name a slice of {', '.join(GRIDS)}, such as v5e-256 or "
            f"4xv5e-256, or a number of {', '.join(GPUS)}, such as h100-8 or 4xh100-8."
        )
    find = _gpus if match[2] in GPUS else _tpus
    found = find(name, match[2], int(match[1] or 1), int(match[3]))
    require(found.chips <= MOST_DEVICES, f"{name} has more than {MOST_DEVICES:,} devices.")
    return found


def _tpus(name: str, generation: str, slices: int, cores: int) -> Topology:
    singles = [Topology(generation, grid) for grid in GRIDS[generation].split()]
    by_cores = {single.chips * single.chip.cores: single for single in singles}
    require(
        cores in by_cores,
        f"Unknown topology '{name}'. After '{generation}-' comes a number of TensorCores: "
        f"{', '.join(map(str, by_cores))}.",
    )
    return by_cores[cores]._replace(slices=slices)


def _gpus(name: str, generation: str, hosts: int, count: int) -> Topology:
    if hosts == 1 and count > GPUS_A_HOST:
        require(
            count % GPUS_A_HOST == 0,
            f"Unknown topology '{name}': a host is assumed to have {GPUS_A_HOST} GPUs, and "
            f"{count} is not a multiple of {GPUS_A_HOST}. Give the number of hosts and the GPUs "
            f"on each, as in 3x{generation}-4 for 3 hosts with 4 GPUs each.",
        )
        hosts, count = count // GPUS_A_HOST, GPUS_A_HOST
    return Topology(generation, f"{hosts}x{count}")
