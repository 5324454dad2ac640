"""Compiles a run's training step for given devices, and reports what it costs."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from loopjax.config.run import RunConfig
from loopjax.model.parameters import count_parameters
from loopjax.model.traced_flops import count_flops
from loopjax.parallel.batches import batch_spec
from loopjax.parallel.chips import Chip
from loopjax.parallel.mesh import count_slices, make_mesh
from loopjax.planning.compiling import Job, costs, weight_collectives_in_loop
from loopjax.planning.inputs import Shapes
from loopjax.planning.memory import advice
from loopjax.planning.work import branch_shares
from loopjax.training.step import Learner

__all__ = ["plan_on", "step_shares", "trace_step", "weight_collectives_in_loop"]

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


def plan_on(run: RunConfig, batch: Shapes, devices: Sequence[Any], chip: Chip) -> dict[str, Any]:
    shape = run.mesh_shape(len(devices), count_slices(devices))
    learner = Learner(run, make_mesh(shape, devices))
    parameters, shares = count_parameters(learner.skeleton), step_shares(learner, batch)
    log.info(
        f"Compiling {parameters:,} parameters for data x fsdp x tensor = %d x %d x %d.", *shape
    )
    with jax.set_mesh(learner.mesh):
        traced = trace_step(learner, batch)
        lowered = traced.lower()
    flops = count_flops(traced.jaxpr, shares)
    found = costs(Job(learner.mesh, learner.skeleton, [lowered], flops, shares=shares), chip)
    return found if found["fits"] else found | {"advice": advice(run, shape, parameters, chip)}
