"""Calls one function in several processes, each with its own share of the cores or the devices.

This process starts no backend meanwhile, since a device may serve only one process.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cloudpickle

from loopjax import interrupts
from loopjax.errors import UserError, require

# Each process of a TPU host needs a port of its own.
FIRST_TPU_PORT = 8476
_ASK_JAX = "import jax; print(jax.default_backend(), jax.local_device_count())"
_SERVE = "from loopjax.parallel.jobs import serve; serve()"

log = logging.getLogger("loopjax")


class Share(NamedTuple):
    """What one job may use."""

    cores: list[int]
    environment: dict[str, str]


def shares(jobs: int, backend: str, devices: int, cores: Sequence[int]) -> list[Share]:
    count, unit = (len(cores), "cores") if backend == "cpu" else (devices, "devices")
    require(
        jobs <= count,
        f"Each job runs on {unit} of its own, so {jobs} jobs need as many {unit}, and there are "
        f"{count}. Ask for fewer jobs.",
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(devices)))).split(",")

    def part(items: Sequence, job: int) -> list:
        size = max(1, len(items) // jobs)
        return list(items[job * size % len(items) :][:size])

    def environment(job: int) -> dict[str, str]:
        if backend == "gpu":
            return {"CUDA_VISIBLE_DEVICES": ",".join(part(visible[:devices], job))}
        if backend == "tpu":  # One chip each, as only some sets of chips make a slice.
            port = FIRST_TPU_PORT + job
            return {
                "TPU_VISIBLE_CHIPS": str(job),
                "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
                "TPU_PROCESS_BOUNDS": "1,1,1",
                "TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{port}",
                "TPU_MESH_CONTROLLER_PORT": str(port),
            }
        return {}

    return [Share(part(cores, job), environment(job)) for job in range(jobs)]


def side_by_side(jobs: int, function: Callable, arguments: tuple) -> None:
    """Returns when all have ended. One that fails leaves its work, and its error, to the caller."""
    payload = cloudpickle.dumps((function, arguments))
    processes: list[subprocess.Popen] = []
    interrupts.deferring.set()  # so that Ctrl-C waits for the jobs to save
    try:
        for number, share in enumerate(_own_shares(jobs), 1):
            processes.append(_start(number, share, payload))
        for number, process in enumerate(processes, 1):
            if (status := process.wait()) < 0:
                log.info(f"Job {number} was killed by signal {-status}. Its run will be resumed.")
    finally:
        for process in processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()  # type: ignore[union-attr]
        for process in processes:
            process.wait()
        interrupts.deferring.clear()


def _own_shares(jobs: int) -> list[Share]:
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    require(
        not (distributed and distributed.is_initialized()),
        "The hosts of a cluster train each run together, so they cannot run jobs side by side. To "
        "give each host jobs of its own, pass --num-processes 1.",
    )
    asked = subprocess.run([sys.executable, "-c", _ASK_JAX], capture_output=True, text=True)
    require(
        asked.returncode == 0,
        "A job cannot start JAX. If this process has used an accelerator, it still holds it: "
        f"start the study in a new process. The job said: {asked.stderr.strip()[-300:]}",
    )
    backend, devices = asked.stdout.split()[-2:]
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if has_affinity else range(os.cpu_count() or 1)
    return shares(jobs, backend, int(devices), cores)


def _start(number: int, share: Share, payload: bytes) -> subprocess.Popen:
    # In a session of its own, a job hears of Ctrl-C once: when its standard input is closed.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE],
        stdin=subprocess.PIPE,
        env=os.environ | share.environment | {"TQDM_DISABLE": "1"},
        start_new_session=True,
    )
    about = {"number": number, "cores": share.cores, "path": sys.path, "size": len(payload)}
    assert process.stdin is not None
    process.stdin.write(json.dumps(about | {"level": log.level}).encode() + b"\n" + payload)
    process.stdin.flush()
    return process


def serve() -> None:
    """The whole life of one job."""
    about = json.loads(sys.stdin.buffer.readline())
    payload, sys.path[:] = sys.stdin.buffer.read(about["size"]), about["path"]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, about["cores"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()

    def numbered(record: logging.LogRecord) -> bool:
        record.msg = f"[job {about['number']}] {record.msg}"
        return True

    log.setLevel(about["level"])
    log.addFilter(numbered)
    try:
        function, arguments = cloudpickle.loads(payload)
        function(*arguments)
    except (UserError, OSError, KeyboardInterrupt):
        sys.exit(1)


def _stop_with_the_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)
