"""Runs each side of a comparison in a process of its own, and has the sides take turns.

A process each keeps their memory and their thread pools apart. Taking turns spreads any drift of
the machine over all of them. This module imports neither JAX nor PyTorch.
"""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

# Does the work once, and returns numbers that show what it computed.
Job = Callable[[], Any]

# A first call is a warm-up, unless it compiled nothing and took so long that warming cannot matter.
LONG_SECONDS = 10
# A side takes no more turns once it has been timed for this long.
PATIENCE_SECONDS = 40
# Names an interpreter that has another version of loopjax, which is then timed as well.
OTHER_PYTHON = "LOOPJAX_OTHER_PYTHON"
# A peer's interpreter need not have loopjax, so this package is found by its path.
START = """
import sys, types
if sys.argv[1]:
    package = sys.modules["loopjax_experiments"] = types.ModuleType("loopjax_experiments")
    package.__path__ = [sys.argv[1]]
from loopjax_experiments.speed.sides import serve
serve(int(sys.argv[2]))
"""


class Unavailable(Exception):
    """Raised by a side that is not worth running on this machine."""


@dataclasses.dataclass(frozen=True)
class Side:
    """`maker` is `module.function`, which takes a scratch folder and `options` and gives a `Job`.

    One that `compiles` is started twice. The second start is timed, and finds the first's programs.
    """

    name: str
    maker: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compiles: bool = False
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # How far its numbers may lie from those of the first side, relatively. None for other work.
    tolerance: float | None = 0.0
    # Where its inputs are, within the scratch folder.
    folder: str = ""
    # Whether it repeats the first side's work with the loopjax of `OTHER_PYTHON`.
    is_other_version: bool = False


@dataclasses.dataclass
class Timing:
    name: str
    seconds: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0
    # Of the first start and of the second.
    compile_seconds: list[float] = dataclasses.field(default_factory=list)
    # The peak of the first start, which holds the compiler's memory too.
    first_peak_bytes: int | None = None
    # Those of another version of loopjax, in the same turns.
    other_version_seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


@dataclasses.dataclass(frozen=True)
class Reply:
    numbers: Any
    seconds: float
    compile_seconds: float
    peak_bytes: int


class Worker(contextlib.AbstractContextManager):
    def __init__(self, side: Side, scratch: Path) -> None:
        self.side, (self.pipe, other_end) = side, multiprocessing.Pipe()
        python, variable = sys.executable, "LOOPJAX_PEER_PYTHON"
        package = str(Path(__file__).parents[1])
        if side.is_other_version:
            variable, package = OTHER_PYTHON, ""
        if side.is_other_version or side.maker.startswith(("peers.", "torch_")):
            python = os.environ.get(variable) or python
        command = [python, "-P", "-c", START, package, str(other_end.fileno())]
        try:
            self.process = subprocess.Popen(command, pass_fds=[other_end.fileno()], stdout=2)
        except OSError as error:
            raise RuntimeError(f"{variable} must name an interpreter: {error}.") from None
        finally:
            other_end.close()
        self.pipe.send((side, str(scratch)))

    def __call__(self) -> Reply:
        try:
            self.pipe.send(None)
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"{self.side.name} failed; its error is above.") from None
        if isinstance(reply, Unavailable):
            raise reply
        return reply

    def __exit__(self, *error: object) -> None:
        self.pipe.close()
        self.process.wait()


def run_once(side: Side, scratch: Path) -> Reply:
    with Worker(side, scratch) as worker:
        return worker()


def with_other_version(sides: Sequence[Side]) -> list[Side]:
    twin = dataclasses.replace(sides[0], name="other version", is_other_version=True)
    return [sides[0], twin, *sides[1:]] if os.environ.get(OTHER_PYTHON) else list(sides)


def take_turns(
    sides: Sequence[Side], scratch: Path, rounds: int, expected: Any = None
) -> dict[str, Timing]:
    """Checks each side against `expected`, or else the first, and then times them.

    A side is not checked if its job returns None, or if it has no tolerance.
    """
    with contextlib.ExitStack() as stack:
        started: list[tuple[Worker, Timing]] = []
        for side in sides:
            print(f"  {side.name}", file=sys.stderr, flush=True)
            timing = Timing(side.name)
            try:
                if side.compiles:
                    cold = run_once(side, scratch)
                    timing.compile_seconds.append(cold.compile_seconds)
                    timing.first_peak_bytes = cold.peak_bytes
                worker = stack.enter_context(Worker(side, scratch))
                first = worker()
            except Unavailable as reason:
                print(f"    left out: {reason}", file=sys.stderr)
                continue
            expected = first.numbers if expected is None else expected
            if first.numbers is not None and side.tolerance is not None:
                failure = f"{side.name} computes different numbers."
                np.testing.assert_allclose(first.numbers, expected, side.tolerance, err_msg=failure)
            timing.compile_seconds.append(first.compile_seconds)
            timing.peak_bytes = first.peak_bytes
            if first.seconds > LONG_SECONDS and not first.compile_seconds:
                timing.seconds.append(first.seconds)
            started.append((worker, timing))
        for _ in range(rounds):
            for worker, timing in started:
                if len(timing.seconds) < rounds and sum(timing.seconds) < PATIENCE_SECONDS:
                    reply = worker()
                    timing.seconds.append(reply.seconds)
                    timing.peak_bytes = reply.peak_bytes
    for worker, timing in started:
        if worker.side.is_other_version:
            started[0][1].other_version_seconds = timing.seconds
    return {timing.name: timing for worker, timing in started if not worker.side.is_other_version}


def serve(descriptor: int) -> None:
    pipe: Connection = Connection(descriptor)
    side, folder = pipe.recv()
    scratch = Path(folder)
    programs = str(scratch / "programs" / re.sub(r"\W+", "_", side.name))
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=programs,
        TORCHINDUCTOR_CACHE_DIR=programs,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # The sides share one GPU.
    )
    os.environ.update(side.environment)
    name, _, function = side.maker.partition(".")
    job = None
    with contextlib.suppress(EOFError):
        while pipe.recv() is None:
            try:
                module = importlib.import_module(f"loopjax_experiments.speed.{name}")
                job = job or getattr(module, function)(scratch / side.folder, **side.options)
            except ModuleNotFoundError as error:
                sys.exit(f'{error}. Run: pip install ".[benchmarks]"')
            except Unavailable as reason:
                pipe.send(reason)
                return
            began = time.perf_counter()
            numbers = job()
            seconds = time.perf_counter() - began
            compiling, on_device = module.usage() if hasattr(module, "usage") else (0.0, None)
            pipe.send(Reply(numbers, seconds, compiling, on_device or _peak_resident_bytes()))


def _peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
