"""The memory that the compiler asks for, and what to change when it is too much."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from loopjax.config.run import RunConfig
from loopjax.device_memory import allocated_bytes
from loopjax.errors import require
from loopjax.parallel.chips import Chip
from loopjax.parallel.mesh import MeshShape

# What JAX takes of a GPU's memory unless it is told otherwise.
GPU_SHARE = 0.75
# JAX refuses to have both set.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_UNITS = "BKMGT"


def peak_bytes(analysis: Any, on_gpu: bool) -> int:
    """A GPU's scratch space is one allocation, gaps and all, which its own peak leaves out."""
    return max(analysis.peak_memory_in_bytes, allocated_bytes(analysis) if on_gpu else 0)


def _share_variable() -> str:
    return next(filter(os.environ.get, _SHARE_VARIABLES), _SHARE_VARIABLES[-1])


def allocatable(chip: Chip, platform: str) -> int:
    """What JAX would allocate in this environment, which a trainer reads from its device."""
    if platform != "gpu":
        return chip.memory_bytes
    name = _share_variable()
    try:
        share = float(os.environ.get(name) or GPU_SHARE)
    except ValueError:
        share = math.nan
    require(0 < share < math.inf, f"{name} must be a share of a GPU's memory, such as 0.9.")
    return int(chip.memory_bytes * min(share, 1))


def allocator_advice(peak: int, chip: Chip, platform: str) -> list[str]:
    """For a job that the device has room for, although JAX would not allocate it."""
    allowed = allocatable(chip, platform)
    if not allowed < peak <= 0.99 * chip.memory_bytes:
        return []
    share = min(99, math.ceil(100 * peak / chip.memory_bytes) + 2) / 100
    return [
        f"Set {_share_variable()}={share}: JAX takes only {allowed / chip.memory_bytes:.0%} of "
        "this GPU's memory unless it is told otherwise."
    ]


def bytes_wanted(message: str) -> int | None:
    """The memory that a refusal says the step needs. Releases of libtpu word it differently."""
    size = rf"([\d.]+)([{_UNITS}])"
    match = re.search(rf"Used {size} of \S+ hbm", message) or re.search(
        rf"\({size}\) exceeds available HBM", message
    )
    return round(float(match[1]) * 1024 ** _UNITS.index(match[2])) if match else None


def advice(run: RunConfig, shape: MeshShape, gathered: int, chip: Chip) -> list[str]:
    """Changes that save memory and leave the training the same, the likeliest to help first.

    `gathered` is what a chip holds of whole weights and gradients, in bytes.
    """
    tensor, model, changes = shape.tensor, run.transformer, []
    rows, parts = run.train.batch_size // shape.row_shards, run.train.micro_batches
    if more := [count for count in range(parts + 1, rows + 1) if rows % count == 0]:
        changes.append(
            f"Raise train.micro_batches to {' or '.join(map(str, more[:4]))}: a chip now works on "
            f"{rows // parts} examples at once."
        )
    if model and model.remat != "block":
        changes.append("Set model.remat=block, which keeps the activations of one block at a time.")
    halves = model and model.key_heads % (2 * tensor) == model.hidden_width % (2 * tensor) == 0
    if halves and shape.row_shards % 2 == 0:
        changes.append(
            f"Set mesh.tensor={2 * tensor}, which halves a row's activations within each layer, "
            "and any gathered weights. It leaves the training state as large, and slows the step."
        )
    if run.mesh.gather_once and shape.fsdp > 1 and gathered > chip.memory_bytes / 8:
        changes.insert(
            0 if gathered > chip.memory_bytes / 2 else len(changes),
            f"Set mesh.gather_once=False: gathered weights and their gradients take "
            f"{gathered / 1e9:.1f} GB a chip. Weights then move in every iteration.",
        )
    return [*changes, "Use more chips, or chips with more memory."]


def inference_advice(found: Mapping[str, Any], usual_rows: int) -> list[str]:
    changes = []
    if found["batch_size"] > usual_rows:
        changes.append(f"Lower --batch-size to {usual_rows}, which is the default for this memory.")
    if found["param_dtype"] == "float32":
        changes.append("Set --param-dtype bfloat16, which halves the weights.")
    elif found["param_dtype"] == "bfloat16":
        changes.append("Set --param-dtype int8, which halves the weights and rounds them.")
    if found["dtype"] == "float32":
        changes.append("Set --dtype bfloat16, which halves the cache and most activations.")
    return [
        *changes,
        "Lower --length, or for generation --loops: the cache grows with both.",
        "Split the model over more chips, as with --mesh 1,1,2, or use chips with more memory.",
    ]
