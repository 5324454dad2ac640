"""Compiles a job's programs for absent devices, and reads off what they cost."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from loopjax.device_memory import is_out_of_memory
from loopjax.layers.parameters import count_parameters
from loopjax.parallel.chips import Chip
from loopjax.parallel.collectives import Collective, read_collectives
from loopjax.parallel.hlo import Program
from loopjax.parallel.mesh import MeshShape, count_slices
from loopjax.parallel.offline import compiler_options
from loopjax.planning import memory_advice
from loopjax.planning.step_time import NO_TIME, kernels, modelled_time
from loopjax.planning.waste import compiled_flops, copies, float32_matmuls_in_loop
from loopjax.recurrence.expected import UNDRAWN, Expected


class Job(NamedTuple):
    """Programs that run one after another. The last is its step, which repeats."""

    mesh: Mesh
    weights: Any
    programs: Sequence[jax.stages.Lowered]
    # Of a step, over all devices.
    flops: float
    expected: Expected = UNDRAWN
    # The shape of one iteration's keys in one layer, on one device.
    cache_slot: tuple[int, ...] = ()


def has_splash(lowered: jax.stages.Lowered) -> bool:
    return 'kernel_name = "splash_' in lowered.as_text()


def costs(job: Job, chip: Chip) -> dict[str, Any]:
    """The keys that every plan has. A job that does not fit gets more advice from the caller."""
    mesh, devices = job.mesh, list(job.mesh.devices.flat)
    platform, splash = devices[0].platform, any(map(has_splash, job.programs))
    on_gpu, allowed = platform == "gpu", memory_advice.allocatable(chip, platform)
    options = compiler_options(platform)
    peaks, texts, in_loop, sent, refusal, time = [], [], None, None, None, NO_TIME
    try:
        for lowered in job.programs:
            compiled = lowered.compile(options) if options else lowered.compile()
            peaks.append(memory_advice.peak_bytes(compiled.memory_analysis(), on_gpu))
            texts.append(compiled.as_text() or "")
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        refusal, peak = (
            str(error).strip().partition("\n")[0],
            memory_advice.bytes_wanted(str(error)),
        )
    else:
        peak, collectives = max(peaks), read_collectives(texts[-1], mesh.size, job.expected)
        weights = [value.shape for value in jax.tree.leaves(job.weights)]
        in_loop = len(weight_collectives_in_loop(collectives, weights, MeshShape(**mesh.shape)))
        sent = round(sum(each.sent_bytes for each in collectives))
        work = list(kernels(Program(texts[-1]), job.expected))
        time = modelled_time(work, collectives, chip, on_gpu, job.flops / mesh.size)

    read = on_gpu and refusal is None  # Only a GPU's programs have been seen.
    compiled_count = compiled_flops(texts[-1], mesh.size, job.expected) if read else None
    fits = refusal is None and (peak or 0) <= allowed
    return {
        "chips": mesh.size,
        "slices": count_slices(devices),
        "mesh": dict(mesh.shape),
        "parameters": count_parameters(job.weights),
        "fits": fits,
        "peak_bytes_per_chip": peak,
        "memory_bytes_per_chip": chip.memory_bytes,
        "allocatable_bytes_per_chip": allowed,
        "fused_attention": splash or any('target="__cudnn$fmha' in text for text in texts),
        "weight_collectives_in_loop": in_loop,
        "float32_matmuls_in_loop": sum(map(float32_matmuls_in_loop, texts)) if read else None,
        "cache_copies": copies(texts[-1], job.cache_slot) if read and job.cache_slot else None,
        "flops_per_step": round(job.flops),
        "compiled_flops_per_step": compiled_count,
        "collective_bytes_per_step": sent,
        **time,
        "compiler_error": refusal,
        "advice": memory_advice.allocator_advice(peak or 0, chip, platform),
    }


def weight_collectives_in_loop(
    collectives: Iterable[Collective], weights: Iterable[tuple[int, ...]], shape: MeshShape
) -> list[Collective]:
    """Those in the model's loops that move weights or their gradients.

    Examples stay on their chips, so any matrix that crosses the data or fsdp axis counts, however
    the compiler padded it. Along the other axes, where activations travel, an array counts if it
    is shaped like part of a weight. Vectors are replicated, so only their gradients' sums count.
    """
    fsdp, tensor, expert = shape.fsdp, shape.tensor, shape.expert

    def sides(shape: Iterable[float]) -> tuple[float, ...]:
        return tuple(sorted(size for size in shape if size != 1))

    whole = set(map(sides, weights))
    parts = {
        sides(np.divide(weight, cut))
        for weight in whole
        for cut in itertools.product({1, fsdp, tensor, fsdp * tensor, expert}, repeat=len(weight))
    }

    def moves_weights(collective: Collective) -> bool:
        places = ({place // (tensor * expert) for place in group} for group in collective.groups)
        crosses = any(len(each) > 1 for each in places)
        summed = crosses and collective.kind == "all-reduce"
        return any(
            (len(array) == 1 and summed and array in whole)
            or (len(array) == 2 and crosses)
            or (len(array) >= 2 and array in parts)
            for array in map(sides, collective.shapes)
        )

    return [each for each in collectives if each.is_looped and moves_weights(each)]
