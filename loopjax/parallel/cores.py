"""A JAX device for each core of a CPU, which only the training step uses.

XLA shares one small operation poorly between cores. They go faster with rows of their own.
"""

import contextlib
import os

import jax
import psutil
from jax.sharding import Mesh

# Each device holds a copy of the model and updates it. Further cores share the operations.
MOST_DEVICES = 8

_made = False


def make_devices() -> None:
    """Does nothing if JAX has started, or has been told how many CPU devices to make."""
    global _made
    told = jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized()
    if told or "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", min(cores, MOST_DEVICES))
        _made = True


def spare_devices() -> int:
    """How many devices `make_devices` added to those that the user knows of."""
    return jax.device_count() - 1 if _made and jax.default_backend() == "cpu" else 0


def device_count() -> int:
    return jax.device_count() - spare_devices()


def are_cores(mesh: Mesh) -> bool:
    """Whether the devices of `mesh` are, to the user, one CPU."""
    return mesh.size > 1 and spare_devices() > 0
