"""A training step, lowered from shapes alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from loopjax.model.jaxpr_flops import count_flops
from loopjax.parallel.mesh import make_mesh
from loopjax.parallel.topology import find_topology
from loopjax.planning.compiling import has_splash
from loopjax.planning.expected_depth import expected_of
from loopjax.planning.inputs import planned_run, settled
from loopjax.planning.planner import trace_step
from loopjax.training.step import Learner


def make_learner(name: str, overrides: Mapping[str, Any], devices: Sequence[Any]) -> Learner:
    run, _ = planned_run(name, overrides)
    return Learner(run, make_mesh(run.mesh_shape(len(devices)), devices))


def lower_step(learner: Learner) -> jax.stages.Lowered:
    _, batch = settled(learner.config)
    with jax.set_mesh(learner.mesh):
        return trace_step(learner, batch).lower()


def lower_for_tpu(name: str, topology: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `loopjax.plan` that are known before the compiler runs, and so need no libtpu."""
    (run, batch), slices = planned_run(name, overrides), find_topology(topology)
    sizes = run.mesh_shape(slices.chips, slices.slices).sizes
    mesh: Any = AbstractMesh(
        tuple(sizes.values()),
        tuple(sizes),
        (AxisType.Auto,) * len(sizes),
        abstract_device=AbstractDevice(slices.chip.kind, slices.chip.cores, "tpu"),
    )
    learner = Learner(run, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = trace_step(learner, batch)
        lowered = traced.lower(lowering_platforms=("tpu",))
    return {
        "mesh": dict(mesh.shape),
        "fused_attention": has_splash(lowered),
        "flops_per_step": count_flops(traced.jaxpr, expected_of(learner, batch)),
    }
