"""Compiles a run's training step for given devices, and reports what it costs."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from loopjax.config.run import RunConfig
from loopjax.layers.parameters import count_parameters
from loopjax.model.jaxpr_flops import count_flops
from loopjax.parallel.batches import batch_spec
from loopjax.parallel.chips import Chip
from loopjax.parallel.mesh import count_slices, make_mesh
from loopjax.planning.compiling import Job, costs
from loopjax.planning.expected_depth import expected_of
from loopjax.planning.inputs import Shapes
from loopjax.planning.memory_advice import advice, allocatable
from loopjax.training.exchange import whole_bytes
from loopjax.training.step import Learner
from loopjax.training.tuning import budget_of, candidates, search

log = logging.getLogger("loopjax")


def trace_step(learner: Learner, batch: Shapes) -> jax.stages.Traced:
    """The trainer's own step, from shapes alone. Call it under the learner's mesh."""

    def placed(value: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return value.update(sharding=NamedSharding(learner.mesh, spec))

    batch = {name: placed(value, batch_spec(value, learner.mesh)) for name, value in batch.items()}
    seed = placed(jax.ShapeDtypeStruct((), np.int32), PartitionSpec())
    return learner.step.trace(learner.abstract_state, batch, seed)


def plan_on(run: RunConfig, batch: Shapes, devices: Sequence[Any], chip: Chip) -> dict[str, Any]:
    shape = run.mesh_shape(len(devices), count_slices(devices))
    learner = Learner(run, make_mesh(shape, devices))
    parameters = count_parameters(learner.skeleton)
    log.info(f"Compiling {parameters:,} parameters for {shape.described}.")
    platform, plans = devices[0].platform, dict[Learner, dict[str, Any]]()
    budget = budget_of(run, allocatable(chip, platform), on_cpu=False)

    def measure(learner: Learner) -> float:
        traced, expected = trace_step(learner, batch), expected_of(learner, batch)
        flops, programs = count_flops(traced.jaxpr, expected), [traced.lower()]
        job = Job(learner.mesh, learner.skeleton, programs, flops, expected)
        plans[learner] = costs(job, chip)
        return plans[learner]["peak_bytes_per_chip"] or math.inf

    with jax.set_mesh(learner.mesh):
        choices = candidates(learner, batch, False, budget)
        choice, needed = search(learner, batch, choices, budget, measure)
        gathered = whole_bytes(learner, choice.micro_batches, choice.exchange)
    found = plans[learner.running(*choice)] | choice._asdict()
    if found["fits"] and run.train.memory_budget is not None and needed > budget:
        found["fits"] = False  # The trainer would refuse it.
        found["advice"].append(f"Raise train.memory_budget: the step takes {needed / 1e9:.3g} GB.")
    if not found["fits"]:
        found["advice"] += advice(learner.running(*choice).config, shape, gathered, chip)
    return found
