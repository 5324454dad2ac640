"""Checks loopjax on one NVIDIA GPU, and then times it. It prints a line of JSON for each result.

Steps are independent of each other, and one that passes 9 minutes is stopped. With --rehearse the
same code runs on any device, without cuDNN, and the timings are at a tiny size.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopjax_experiments.speed import gpu_speed
from loopjax_experiments.speed.rows import Row
from loopjax_experiments.speed.sides import Side, run_once

CHECKS = ("parity", "cache", "exits", "resume", "attention")
TIMINGS = ("utilisation", "pytorch", "decoding")
NEED_REFERENCE = CHECKS[:3]
STEP_SECONDS = 540


def describe_device(scratch: Path) -> dict[str, Any]:
    """In a process of its own, so that this one holds none of the GPU's memory."""
    return run_once(Side("device", "ours.describe_device"), scratch).numbers


def rows_of(step: str, scratch: Path, reference: Path, rehearse: bool) -> Iterator[Row]:
    device = describe_device(scratch)
    if step in CHECKS:
        from loopjax_experiments.speed import checks

        rows = getattr(checks, step)(reference, scratch)
    else:
        rows = getattr(gpu_speed, step)(scratch, device, rehearse)
    yield from ({"step": step, **row, "device": device["kind"]} for row in rows)


def passes(step: str, options: list[str]) -> bool:
    """In a process of its own, which gives the GPU's memory back and can be stopped."""
    began = time.monotonic()
    command = [sys.executable, "-m", "loopjax_experiments.speed.gpu", step, "--here", *options]
    with subprocess.Popen(command, start_new_session=True) as child:
        try:
            passed, outcome = child.wait(STEP_SECONDS) == 0, "failed"
        except subprocess.TimeoutExpired:
            passed, outcome = False, "was stopped"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    seconds = time.monotonic() - began
    print(f"{step} {'passed' if passed else outcome} after {seconds:.0f} s.", file=sys.stderr)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, every = parser.add_argument, CHECKS + TIMINGS
    add("steps", nargs="*", metavar="STEP", help=f"default: {' '.join(every)}")
    add("--rehearse", action="store_true")
    add("--reference", type=Path, default="tests/pretrained/reference", help="default: %(default)s")
    add("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps = args.steps or every
    if unknown := set(steps) - set(every):
        parser.error(f"{', '.join(sorted(unknown))} is none of {', '.join(every)}")
    if set(steps) & set(NEED_REFERENCE) and not (args.reference / "ouro").is_dir():
        parser.error(f"{args.reference} has no checkpoints. Run this in a checkout of loopjax.")

    if not args.here:
        with tempfile.TemporaryDirectory() as scratch:
            if not args.rehearse and describe_device(Path(scratch))["platform"] != "gpu":
                sys.exit('JAX finds no GPU. Run pip install ".[cuda13]", or add --rehearse.')
        options = [f"--reference={args.reference}", *["--rehearse"] * args.rehearse]
        if failed := [step for step in steps if not passes(step, options)]:
            sys.exit(f"Failed: {', '.join(failed)}.")
        return
    passed = True
    with tempfile.TemporaryDirectory(prefix="loopjax-speed-") as scratch:
        for row in rows_of(steps[0], Path(scratch), args.reference, args.rehearse):
            print(json.dumps(row), flush=True)
            passed &= row.get("passed", True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
