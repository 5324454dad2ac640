"""Checks loopjax on one NVIDIA GPU, and then times it. It prints a line of JSON for each result.

Steps are independent of each other. One that passes 9 minutes is stopped, and all end within 29.
With --rehearse the same code runs on any device, without cuDNN, and the timings are at a tiny size.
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
NEED_REFERENCE = CHECKS[:3]
# What matters most comes first, in case the time runs out.
STEPS = ("parity", "attention", *gpu_speed.STEPS, "cache", "exits", "resume", "decoding")
STEP_SECONDS, ALL_SECONDS = 9 * 60, 29 * 60


def describe_device(scratch: Path) -> dict[str, Any]:
    """In a process of its own, so that this one holds none of the GPU's memory."""
    return run_once(Side("device", "ours.describe_device"), scratch).numbers


def rows_of(step: str, scratch: Path, reference: Path, rehearse: bool) -> Iterator[Row]:
    device = describe_device(scratch)
    if step in CHECKS:
        from loopjax_experiments.speed import checks

        rows = getattr(checks, step)(reference, scratch)
    elif step == "decoding":
        rows = gpu_speed.decoding(scratch, rehearse)
    else:
        rows = gpu_speed.training(step, scratch, device, rehearse)
    yield from ({"step": step, **row, "device": device["kind"]} for row in rows)


def passes(step: str, options: list[str], deadline: float) -> bool:
    """In a process of its own, which gives the GPU's memory back and can be stopped."""
    if (began := time.monotonic()) >= deadline:
        print(f"{step} was left out, for lack of time. Run it alone.", file=sys.stderr)
        return False
    command = [sys.executable, "-m", "loopjax_experiments.speed.gpu", step, "--here", *options]
    with subprocess.Popen(command, start_new_session=True) as child:
        try:
            passed, outcome = child.wait(min(STEP_SECONDS, deadline - began)) == 0, "failed"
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
    add, deadline = parser.add_argument, time.monotonic() + ALL_SECONDS
    add("steps", nargs="*", metavar="STEP", help=f"default: {' '.join(STEPS)}")
    add("--rehearse", action="store_true")
    add("--reference", type=Path, default="tests/pretrained/reference", help="default: %(default)s")
    add("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps = args.steps or STEPS
    if unknown := set(steps) - set(STEPS):
        parser.error(f"{', '.join(sorted(unknown))} is none of {', '.join(STEPS)}")
    if set(steps) & set(NEED_REFERENCE) and not (args.reference / "ouro").is_dir():
        parser.error(f"{args.reference} has no checkpoints. Run this in a checkout of loopjax.")

    if not args.here:
        with tempfile.TemporaryDirectory() as scratch:
            if not args.rehearse and describe_device(Path(scratch))["platform"] != "gpu":
                sys.exit('JAX finds no GPU. Run pip install ".[cuda13]", or add --rehearse.')
        options = [f"--reference={args.reference}", *["--rehearse"] * args.rehearse]
        if failed := [step for step in steps if not passes(step, options, deadline)]:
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
