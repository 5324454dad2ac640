"""A model of a compiled step's time, kernel by kernel. It is a bound, and measures nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loopjax.parallel.chips import Chip
from loopjax.parallel.collectives import Collective, is_collective
from loopjax.parallel.hlo import HANDS_ON, Instruction, Program, called
from loopjax.planning.kernel_bytes import bytes_of
from loopjax.planning.kernel_flops import flops_of, is_cudnn_attention
from loopjax.recurrence.expected import Expected

# The shares of a device's published rates that a very good kernel is taken to reach.
COMPUTE_SHARE, MEMORY_SHARE = 0.8, 0.9
# No kernel on a GPU is quicker than this. A TPU runs its whole program from one launch.
LAUNCH_SECONDS = 2e-6
KINDS = ("matmuls", "attention", "other", "collectives")
NO_TIME = {"modelled_step_seconds": None, "modelled_step_shares": None}


class Kernel(NamedTuple):
    kind: str
    runs: float
    # Of one run.
    flops: float
    bytes: float
    in_float32: bool


def kernels(program: Program, expected: Expected) -> Iterator[Kernel]:
    """All but the collectives. A splash kernel's FLOPs are not printed, and so are 0."""
    for each in filter(_is_kernel, program.instructions(expected)):
        products = [part for part in _parts(each, program) if flops_of(part)]
        kind = "matmuls" if products else "other"
        if is_cudnn_attention(each) or (each.operation == "custom-call" and "splash" in each.label):
            kind = "attention"
        wide = any(side.startswith("f32") for x in products for side in x.operand_types[:2])
        yield Kernel(kind, each.runs, sum(map(flops_of, products)), bytes_of(each, program), wide)


def _is_kernel(each: Instruction) -> bool:
    if each.fused or each.operation in HANDS_ON or is_collective(each):
        return False
    # Work in the background counts once: a fusion where it starts, and a copy where it is done.
    if each.operation.endswith(("-start", "-update", "-done")):
        return each.operation.endswith("-start" if "fusion" in each.operation else "-done")
    return 'custom_call_target="AllocateBuffer"' not in each.rest


def _parts(each: Instruction, program: Program) -> Iterator[Instruction]:
    yield each
    for body in called("calls", each.rest):
        for line in program.lines(body):
            yield from _parts(line, program)


def modelled_time(
    found: Sequence[Kernel],
    collectives: Sequence[Collective],
    chip: Chip,
    on_gpu: bool,
    traced_flops: float,
) -> dict[str, Any]:
    """Each kernel takes as long as its slowest part, and nothing runs beside anything else.

    `traced_flops` are one device's, as counted before compiling.
    """
    printed = sum(kernel.runs * kernel.flops for kernel in found)
    if math.isnan(printed):
        return NO_TIME
    rate, bandwidth = COMPUTE_SHARE * chip.peak_flops, MEMORY_SHARE * chip.memory_bandwidth
    launch, seconds = LAUNCH_SECONDS * on_gpu, dict.fromkeys(KINDS, 0.0)
    for kernel in found:
        # A GPU's tensor cores take float32 at half of their rate.
        computing = kernel.flops / rate * (2 if on_gpu and kernel.in_float32 else 1)
        seconds[kernel.kind] += kernel.runs * max(computing, kernel.bytes / bandwidth, launch)
    if any(kernel.kind == "attention" and not kernel.flops for kernel in found):
        seconds["attention"] = max(seconds["attention"], (traced_flops - printed) / rate)
    if chip.link_bandwidth:
        for each in collectives:  # A chip receives as much as it sends.
            sending = 2 * each.sent_bytes / chip.link_bandwidth
            seconds["collectives"] += max(sending, each.runs * launch)

    if not (total := sum(seconds.values())):
        return NO_TIME
    shares: dict[str, float | None] = {kind: time / total for kind, time in seconds.items()}
    if collectives and not chip.link_bandwidth:
        shares["collectives"] = None
    return {"modelled_step_seconds": total, "modelled_step_shares": shares}
