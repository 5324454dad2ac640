"""TPUs and GPUs that are not there, which programs can be compiled for."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from loopjax.errors import require
from loopjax.parallel.chips import Chip
from loopjax.parallel.gpu_target import target_config
from loopjax.parallel.topology import Topology

OFFLINE_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    # Without these, libtpu asks the cloud metadata server what machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    # A real GPU is left alone, and the lack of one is no fault.
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
}


def require_compiler(topology: Topology) -> None:
    if topology.is_gpu:
        require(
            any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
            "Compiling for a GPU needs JAX's CUDA plugin, which runs on Linux. Install loopjax's "
            'extra for it, as in pip install ".[cuda13]" or ".[cuda]". No GPU is needed.',
        )
        return
    require(
        importlib.util.find_spec("libtpu"),
        "Compiling for a TPU needs its compiler, libtpu, which runs on x86-64 Linux. Install it "
        "with pip install 'jax[tpu]', or with loopjax's tpu extra. No TPU is needed.",
    )


def offline_devices(topology: Topology, chip: Chip) -> Sequence[Any]:
    """Call it before JAX has used any backend. `chip` may have less memory than the real one."""
    require_compiler(topology)
    os.environ.update(OFFLINE_ENVIRONMENT)

    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    generation, grid, slices = topology
    if topology.is_gpu:
        target = target_config(generation, chip)
        found = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x{grid}")
        return found.devices
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if generation in ("v4", "v5p"):  # one device for a chip's two cores, as on Cloud
        options["chip_config_name"] = "megacore"
    if grid == "1x1":  # a host is otherwise taken to have 2 x 2 chips
        options["chips_per_host_bounds"] = (1, 1, 1)
    return topologies.get_topology_desc(f"{generation}:{grid}", "tpu", **options).devices


def compiler_options(platform: str) -> dict[str, Any]:
    """From jax 0.12 on, XLA has cuDNN build each of its kernels, which needs a GPU's driver.

    This option leaves cuDNN's calls in the program unbuilt, as earlier releases do unasked.
    """
    import jax

    builds_kernels = platform == "gpu" and jax.__version_info__ >= (0, 12)
    return {"xla_gpu_experimental_disable_binary_libraries": True} if builds_kernels else {}
