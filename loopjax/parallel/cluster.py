"""Joining the processes of a pod or a cluster into one JAX program."""

import glob
import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import Any

from loopjax.errors import UserError, require

PEER_TIMEOUT = 40
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

log = logging.getLogger("loopjax")


def join_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    peer_timeout: int = PEER_TIMEOUT,
) -> None:
    """Joins the other processes of this job, if it has any. Call it before any other use of JAX.

    Args:
        coordinator: The first process's HOST:PORT. A TPU pod and a SLURM step need no arguments.
        num_processes: How many there are. With 1, this one stays alone.
        process_id: This one's number, from 0.
        peer_timeout: Seconds of silence after which a process is taken for dead, ending the others.
    """
    import jax  # the command line's help reads this module, and must not wait for JAX

    require(peer_timeout >= 1, f"--peer-timeout must be at least 1 second, not {peer_timeout}.")
    on_tpu = "tpu" in (jax.config.values["jax_platforms"] or "tpu") and _has_tpu()
    if (coordinator, num_processes, process_id) == (None, None, None):
        options = _detected(on_tpu)
    elif (options := _explicit(coordinator, num_processes, process_id)) is None and on_tpu:
        _leave_the_slice()
    if options is None or jax.distributed.is_initialized():
        return
    # That service would swallow a SIGTERM that comes outside training, which has its own handler.
    jax.config.update("jax_enable_preemption_service", False)
    log.info("Waiting for the other hosts.")
    try:
        jax.distributed.initialize(
            **options, heartbeat_timeout_seconds=peer_timeout, shutdown_timeout_seconds=peer_timeout
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other hosts ({str(error).strip().splitlines()[0]}). Start the same "
            "command on each of them, or pass --num-processes 1 to run alone."
        ) from None
    log.info("%d hosts with %d devices in all.", jax.process_count(), jax.device_count())
    if jax.process_index():
        log.setLevel(logging.ERROR)


def _explicit(coordinator: str | None, count: int | None, index: int | None) -> dict | None:
    if count == 1 and not index:
        return None
    if coordinator is None or count is None or index is None:
        raise UserError("Give all of --coordinator, --num-processes and --process-id, or none.")
    require(
        0 <= index < count,
        f"--process-id counts from 0, and must be below --num-processes: it is {index} of {count}.",
    )
    host, _, port = coordinator.rpartition(":")
    require(
        re.fullmatch(r"[^\s/]+", host) and port.isdecimal() and 0 < int(port) < 2**16,
        f"--coordinator must be HOST:PORT, with a free port of process 0, not '{coordinator}'.",
    )
    return {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": index,
        # JAX would listen on every interface, even for a job on one machine.
        "coordinator_bind_address": coordinator if host in _LOOPBACK else None,
        "cluster_detection_method": "deactivate",
    }


def _detected(on_tpu: bool) -> dict[str, Any] | None:
    """Decided here, as JAX's own detection fails on a lone machine and may ask a cloud's server."""
    if "SLURM_STEP_NODELIST" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return {"cluster_detection_method": "slurm"}
    if not on_tpu:
        return None
    # Colab, Kaggle and Kubernetes list the workers. A TPU VM has to be asked.
    workers = _listed_workers()
    if workers is None:
        return None if "TPU_SKIP_MDS_QUERY" in os.environ else {}
    return {} if "," in workers or os.environ.get("MEGASCALE_NUM_SLICES", "1") != "1" else None


def _listed_workers() -> str | None:
    """From the first of the places that JAX reads, in its order."""
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES"))
    remedy = "Name a file that lists the hosts, or pass --num-processes 1 to run alone."
    try:
        workers = Path(path).read_text(encoding="utf-8").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read TPU_PROCESS_ADDRESSES_PATH ({error}). {remedy}") from None
    require(workers, f"TPU_PROCESS_ADDRESSES_PATH names {path}, which is empty. {remedy}")
    return workers


def _leave_the_slice() -> None:
    """libtpu starts a whole pod, whatever JAX is told, unless it is bounded to one host."""
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # The user has chosen this host's chips.
        return
    os.environ.update(TPU_PROCESS_BOUNDS="1,1,1", TPU_HOST_BOUNDS="1,1,1")  # two names for it
    if len(_tpu_files()) == 4:  # as on every host of a pod; libtpu knows a lone host's own layout
        os.environ.setdefault("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1")


def _has_tpu() -> bool:
    return bool(_tpu_files() and importlib.util.find_spec("libtpu"))


def _tpu_files() -> list[str]:
    return glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
