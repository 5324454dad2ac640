"""Running out of memory as one message, and where it can be foreseen, before anything is built."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil
from jaxtyping import PyTree

from loopjax.errors import UserError

# Under versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OutOfMemory(UserError):
    """A job needs more memory than there is."""


def host_bytes() -> int:
    """The most that this process could ever have: the machine's, its container's or its own cap."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no container, or it has no limit.
            limits.append(int(Path(file).read_text()))
    if sys.platform == "linux":
        cap, _ = (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:  # Libraries and threads take addresses that they never use.
            held = process.memory_info()
            limits.append(max(0, cap - held.vms) + held.rss)
    return min(limits)


def device_bytes(mesh: jax.sharding.Mesh) -> int:
    """Of one device. CPU devices share their host's."""
    stats = mesh.local_devices[0].memory_stats() or {}
    return stats.get("bytes_limit") or host_bytes() // len(mesh.local_devices)


def held_bytes(arrays: PyTree) -> int:
    """Of one device's part. They may be mere shapes."""

    def held(x: Any) -> tuple[int, ...]:
        return x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape

    return sum(math.prod(held(x)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def allocated_bytes(analysis: Any) -> int:
    """What a compiled program holds while it runs, by its `memory_analysis()`."""
    kept = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    return kept - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes


def is_cpu(mesh: jax.sharding.Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def require_memory(needed: float, mesh: jax.sharding.Mesh, what: str, remedy: str) -> None:
    """A CPU grants any allocation and is killed when it fills it, so it has to be asked first.

    An accelerator refuses cleanly, and knows better than an estimate.
    """
    if is_cpu(mesh) and needed > (there := device_bytes(mesh)):
        raise OutOfMemory(
            f"Out of memory: {what} would take {needed / 1e9:,.1f} GB on a device that has "
            f"{there / 1e9:,.1f} GB. {remedy}"
        )


@contextlib.contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Decorates an entry point, with what its user can lower."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        text = " ".join(str(error).split())
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"Out of memory ({text[:200] or 'on the host'}). {remedy}") from None


def is_out_of_memory(error: Exception) -> bool:
    signs = ("RESOURCE_EXHAUSTED", "Out of memory allocating")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
