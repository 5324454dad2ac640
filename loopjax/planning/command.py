"""`loopjax.plan`. Nothing here imports JAX: the work is done in another process."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from loopjax.errors import UserError, require, unknown
from loopjax.parallel.offline import offline_devices, require_compiler
from loopjax.parallel.topology import find_topology
from loopjax.planning.isolation import call_offline

JOBS = ("train", "generate", "score")
# The options of an inference job, with what a training config has in their place.
IN_TRAINING = {
    "batch_size": "train.batch_size",
    "length": "train.length",
    "loops": "model.loops",
    "dtype": "model.dtype",
    "param_dtype": None,
    "mesh": "mesh.data, mesh.fsdp and mesh.tensor",
}


def plan(
    config: Any,
    topology: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    job: str = "train",
    memory: float | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    loops: int | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    mesh: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Compiles a job for devices such as `v5e-256` or `h100-8`, and says whether it fits.

    It needs no accelerator, data or network, and leaves this process's JAX as it is.
    docs/reference/devices.md describes the keys of the result.

    Args:
        config: As for `train`. To generate or score, it may also be a model's folder.
        topology: The devices.
        overrides: Dotted config keys and their values.
        job: `train`, `generate` or `score`. The arguments after `memory` are for the last two.
        memory: A device's, in GB, in place of the real one's.
        batch_size: Rows at once. None: what memory allows.
        length: Tokens in a row, prompt and new ones together.
        loops: The depth. None: as trained.
        dtype, param_dtype: As for `load`.
        mesh: The sizes of (data, fsdp, tensor).
    """
    if job not in JOBS:
        raise unknown("job", job, JOBS)
    require(
        memory is None or (isinstance(memory, Real) and 0.001 <= float(memory) < math.inf),
        f"memory is a device's memory in GB, such as 16, not {memory!r}.",
    )
    values = (batch_size, length, loops, dtype, param_dtype, mesh)
    options = {key: v for key, v in zip(IN_TRAINING, values, strict=True) if v is not None}
    if job == "train" and options:
        key = next(iter(options))
        instead = f"For training, set {IN_TRAINING[key]}." if IN_TRAINING[key] else "Leave it out."
        raise UserError(f"{key} is for the jobs generate and score. {instead}")
    require_compiler(find_topology(topology))
    config = os.fspath(config) if isinstance(config, os.PathLike) else config
    return call_offline(_plan_here, config, topology, dict(overrides or {}), job, memory, options)


def _plan_here(
    config: Any,
    name: str,
    overrides: Mapping[str, Any],
    job: str,
    memory: float | None,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    from loopjax.planning.inference import plan_inference
    from loopjax.planning.inputs import planned_model, planned_run
    from loopjax.planning.planner import plan_on

    topology = find_topology(name)
    chip = topology.chip._replace(memory_bytes=round(memory * 1e9)) if memory else topology.chip
    about = {"topology": name, "job": job}
    if job == "train":
        run, batch = planned_run(config, overrides)
        return about | plan_on(run, batch, offline_devices(topology, chip), chip)
    model = planned_model(config, overrides)
    return about | plan_inference(job, model, offline_devices(topology, chip), chip, **options)
