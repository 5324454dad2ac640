"""Compiles a run's training step for given devices, and reports what it costs."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from loopjax.model.loop import SCOPE
from loopjax.model.parameters import count_parameters
from loopjax.parallel.batches import batch_spec
from loopjax.parallel.chips import Tpu
from loopjax.parallel.collectives import Collective, read_collectives
from loopjax.parallel.mesh import Shape, count_slices, make_mesh
from loopjax.planning import memory
from loopjax.planning.inputs import Shapes
from loopjax.planning.work import branch_shares, count_flops
from loopjax.training.config import RunConfig
from loopjax.training.step import Learner

log = logging.getLogger("loopjax")


def trace_step(learner: Learner, batch: Shapes) -> jax.stages.Traced:
    """The trainer's own step, from shapes alone. Call it under the learner's mesh."""

    def placed(value: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return value.update(sharding=NamedSharding(learner.mesh, spec))

    batch = {name: placed(value, batch_spec(value)) for name, value in batch.items()}
    seed = placed(jax.ShapeDtypeStruct((), np.int32), PartitionSpec())
    return learner.step.trace(learner.abstract_state, batch, seed)


def step_shares(learner: Learner, batch: Shapes) -> list[float]:
    """A task that sets each batch's depth is taken at its greatest, the model's."""
    loops = learner.skeleton.loops
    return branch_shares(learner.config.depth, loops, loops if "loops" in batch else None)


def has_splash(lowered: jax.stages.Lowered) -> bool:
    return 'kernel_name = "splash_' in lowered.as_text()


def plan_on(run: RunConfig, batch: Shapes, devices: Sequence[Any], chip: Tpu) -> dict[str, Any]:
    shape = run.mesh_shape(len(devices), count_slices(devices))
    learner, chips = Learner(run, make_mesh(shape, devices)), math.prod(shape)
    weights = [value.shape for value in learner.abstract_state.parameters.values()]
    parameters, shares = count_parameters(learner.skeleton), step_shares(learner, batch)
    log.info(
        f"Compiling {parameters:,} parameters for data x fsdp x tensor = %d x %d x %d.", *shape
    )
    with jax.set_mesh(learner.mesh):
        traced = trace_step(learner, batch)
        lowered = traced.lower()
    flops = count_flops(traced.jaxpr, shares)
    seconds = flops / (chips * chip.peak_flops)

    in_loop = sent = refusal = None
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not memory.is_out_of_memory(str(error)):
            raise
        refusal, peak = str(error).strip().partition("\n")[0], memory.bytes_wanted(str(error))
    else:
        peak = compiled.memory_analysis().peak_memory_in_bytes  # type: ignore[union-attr]
        collectives = read_collectives(compiled.as_text() or "", chips, shares)
        in_loop = len(weight_collectives_in_loop(collectives, weights, shape))
        sent = round(sum(each.sent_bytes for each in collectives))
        if chip.link_bandwidth:  # a chip receives as much as it sends
            seconds = max(seconds, 2 * sent / chip.link_bandwidth)

    fits = refusal is None and (peak or 0) <= chip.memory_bytes
    return {
        "chips": chips,
        "slices": count_slices(list(learner.mesh.devices.flat)),
        "mesh": dict(learner.mesh.shape),
        "parameters": parameters,
        "fits": fits,
        "peak_bytes_per_chip": peak,
        "memory_bytes_per_chip": chip.memory_bytes,
        "splash_attention": has_splash(lowered),
        "weight_collectives_in_loop": in_loop,
        "flops_per_step": round(flops),
        "collective_bytes_per_step": sent,
        "estimated_step_seconds_lower_bound": seconds,
        "compiler_error": refusal,
        "advice": [] if fits else memory.advice(run, shape, parameters, chip),
    }


def weight_collectives_in_loop(
    collectives: Iterable[Collective], weights: Iterable[tuple[int, ...]], shape: Shape
) -> list[Collective]:
    """Those in the model's loops that move weights or their gradients.

    Examples stay on their chips, so any matrix that crosses the data or fsdp axis counts, however
    the compiler padded it. Along the tensor axis, where activations travel, a matrix counts if it
    is shaped like part of a weight. Vectors are replicated, so only their gradients' sums count.
    """
    _, fsdp, tensor = shape

    def sides(shape: Iterable[float]) -> tuple[float, ...]:
        return tuple(sorted(size for size in shape if size != 1))

    whole = set(map(sides, weights))
    parts = {
        sides(np.divide(weight, cut))
        for weight in whole
        for cut in itertools.product({1, fsdp, tensor, fsdp * tensor}, repeat=len(weight))
    }

    def moves_weights(collective: Collective) -> bool:
        crosses = any(len({place // tensor for place in group}) > 1 for group in collective.groups)
        summed = crosses and collective.kind == "all-reduce"
        return any(
            (len(array) == 1 and summed and array in whole)
            or (len(array) == 2 and crosses)
            or (len(array) >= 2 and array in parts)
            for array in map(sides, collective.shapes)
        )

    looped = (each for each in collectives if any(SCOPE in name for name in each.loops))
    return list(filter(moves_weights, looped))
