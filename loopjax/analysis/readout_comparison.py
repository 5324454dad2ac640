"""Compares every readout of a language model on one task: recorded, calibrated, then really run."""

import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from loopjax.analysis.task_trajectories import Part, halves, record_part, run_part
from loopjax.analysis.thresholds import Point, pareto_front
from loopjax.analysis.trajectory import Trajectory, recordable
from loopjax.device_memory import explaining_memory
from loopjax.errors import require
from loopjax.evaluation.evaluate import loaded
from loopjax.evaluation.scoring import Scorer, describe_settings
from loopjax.evaluation.tasks import NamedPaths, named_paths, read_tasks, require_used
from loopjax.halting.readouts import ORACLE, Exit, Readout, ReadoutLike
from loopjax.model.network import Network
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.placement import hardware_of
from loopjax.report.page import REPORT_FILES, Page
from loopjax.report.results import Results, Row, RunStatus
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path, owning
from loopjax.tasks.puzzles import PUZZLES

log = logging.getLogger("loopjax")

THRESHOLDS = 40
LONG_RUN_SECONDS = 300
FULL = "no exit"


@without_mesh()
@explaining_memory("Lower --max-length, --loops or --limit, or add --param-dtype bfloat16.")
def compare_readouts(
    model: Network | str | os.PathLike,
    task: NamedPaths,
    workdir: str | os.PathLike,
    *,
    readouts: Sequence[ReadoutLike] | None = None,
    accuracy: float | None = None,
    depth: float | None = None,
    loops: int | None = None,
    format: str | None = None,
    shots: int | None = None,
    limit: int | None = None,
    max_length: int | None = None,
    config: Any = None,
    mesh: Mesh | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
) -> Results:
    """Writes `results.csv` and `report.html`, with a condition for each readout.

    Thresholds are calibrated by real exits on alternate items, and all figures are from the others.

    Args:
        model: A language model, or anything that `load` takes.
        task: One benchmark, as `NAME=PATH`.
        workdir: The folder to write.
        readouts: Names or functions. None: all that the model supplies.
        accuracy, depth: The one target. By default, a mean depth of three quarters of the loops.
        loops: The full depth. None: as trained.
        format, shots, limit, max_length: As for `evaluate`.
        config, mesh, dtype, param_dtype: As for `load`.
    """
    require(accuracy is None or depth is None, "Give one target: an accuracy or a depth.")
    require(
        accuracy is None or 0 <= accuracy <= 1,
        "The target accuracy is a fraction from 0 to 1, such as 0.7.",
    )
    require(depth is None or depth >= 1, "The target depth must be at least 1.")
    require(
        not any(name in PUZZLES for name, _ in named_paths(task)),
        "Readouts are compared on text and benchmarks, and take no puzzles. Use `loopjax solve`, "
        "where a puzzle model halts by itself, or `loopjax eval` or `loopjax diagnose`, which "
        "score each depth.",
    )
    require_used(task, {"format": format, "shots": shots})
    folder, tasks = as_path(workdir), read_tasks(task, format, shots, (), limit, None)
    require(len(tasks) == 1, "Readouts are compared on one task at a time.")
    require(
        not tasks[0].questions,
        f"Readouts are compared on likelihood scores, and the task {tasks[0].name} generates its "
        "answers. Use `loopjax eval --readout` for that task.",
    )
    require_nothing_lost(folder, REPORT_FILES, "empty", is_ours=False)
    model = loaded(model, mesh, config, dtype, param_dtype)
    found, scorer = recordable(model, readouts), Scorer(model, loops, max_length)
    name, deepest = tasks[0].name, scorer.depths[-1]
    require(deepest > 1, "With one loop there is no exit to choose. Give more loops.")
    validation, test = halves(scorer, tasks[0], limit)
    require(
        accuracy is None or test.metric == "acc",
        f"{name} is measured in bits per byte, and has no accuracy. Give a target depth.",
    )
    if accuracy is None and depth is None:
        depth = 0.75 * deepest

    def exiting(readout: Readout, threshold: float) -> Scorer:
        return Scorer(model, deepest, max_length, Exit(readout, jax.numpy.float32(threshold)))

    with owning(folder):
        # Another command may have come and gone since.
        require_nothing_lost(folder, REPORT_FILES, "empty", is_ours=False)
        log.info("Recording %d loops, to sweep %d readouts.", deepest, len(found))
        tuning, testing = (record_part(scorer, part, found, name) for part in (validation, test))
        real_exits = functools.partial(_point, exiting, validation, found, name)
        tuning = dataclasses.replace(tuning, real_exits=real_exits)
        rows = [{"condition": FULL, **row} for row in _real(scorer, test, name)]
        for readout in (*found, None):
            label = readout.name if readout else ORACLE
            points = tuning.sweep(label, THRESHOLDS)
            own = list(_curve(testing, label, [p.threshold for p in pareto_front(points)], test))
            log.info("Calibrating %s.", label)
            threshold = tuning.calibrate(label, accuracy=accuracy, depth=depth)
            if threshold is not None:
                own += _recorded(testing, label, threshold, test)
                own += _real(exiting(readout, threshold), test, name) if readout else ()
            rows += [{"condition": label, **row} for row in own]

        hardware, settings = hardware_of(scorer.mesh), scorer.settings
        runs = [RunStatus(label, 0, "finished", hardware) for label in (FULL, *tuning.readouts)]
        columns = settings | {"cut_prompts": test.cut_prompts}
        results = Results([{"seed": 0, **row, **columns} for row in rows], runs, None)
        results.write_csv(folder / "results.csv")
        page = Page(f"Readouts on {name}, with up to {deepest} loops", results, folder)
        target = f"a mean depth of {depth:g}" if accuracy is None else f"{accuracy:.1%} accuracy"
        _report(results, page, test.metric, target)
        if validation.cut_prompts or test.cut_prompts:
            page.finding(
                f"Prompts were cut to their last {scorer.length:,} tokens: {test.cut_prompts:,} "
                f"of those scored, and {validation.cut_prompts:,} of those that calibrated."
            )
        page.text(describe_settings(settings))
        return page.publish()


def _point(
    exiting: Callable[[Readout, float], Scorer],
    part: Part,
    readouts: Sequence[Readout],
    task: str,
    name: str,
    threshold: float,
) -> Point:
    """With real exits, and in the terms of the part's recording."""
    [readout] = (each for each in readouts if each.name == name)
    values = run_part(exiting(readout, threshold), part, task)
    accuracy = values["acc"] if part.metric == "acc" else -values[part.metric]
    return Point(threshold, accuracy, values["mean_scored_depth"])


def _curve(test: Trajectory, readout: str, thresholds: list[float], part: Part) -> Iterator[Row]:
    for point in (test.at(readout, threshold) for threshold in thresholds):
        at = {"form": "recorded", "threshold": point.threshold, "depth": point.depth}
        yield {"metric": f"{part.metric}_by_depth", "value": abs(point.accuracy), **at}


def _recorded(test: Trajectory, readout: str, threshold: float, part: Part) -> Iterator[Row]:
    point = test.at(readout, threshold)
    values = {"threshold": threshold, part.metric: abs(point.accuracy)}
    for metric, value in (values | {"mean_scored_depth": point.depth}).items():
        yield {"metric": metric, "value": value, "form": "recorded"}


def _real(scorer: Scorer, part: Part, name: str) -> Iterator[Row]:
    """The time includes packing. A short run is made twice, so that it leaves out compiling."""
    for _ in range(2):
        began = time.perf_counter()
        values = run_part(scorer, part, name)
        if (seconds := time.perf_counter() - began) > LONG_RUN_SECONDS:
            break
    for metric, value in (values | {"seconds": seconds}).items():
        yield {"metric": metric, "value": value, "form": "exit"}


def _report(results: Results, page: Page, metric: str, target: str) -> None:
    real, recorded = results.where(form="exit"), results.where(form="recorded")
    for label in results.distinct("condition"):
        own = {row["metric"]: row["value"] for row in real.where(condition=label).rows}
        if own:
            depth = own.get("mean_depth", math.nan)
            spent = "" if label == FULL else f" at a mean depth of {depth:.2f}"
            page.finding(f"{label}: {metric} {own[metric]:.4f}{spent}, in {own['seconds']:.3g} s.")
        elif label != ORACLE:
            page.finding(f"{label}: no threshold reaches {target} on the calibration half.")
    page.text(
        f"Thresholds were calibrated for {target}, by real exits on alternate items. Every figure "
        "is from the others. In the recorded form all tokens run every loop and each scored token "
        "is read at its exit, which saves no time. In the exit form every token, the context's "
        "too, really stops, and later tokens see its last keys and values."
    )
    page.curves(
        "readouts",
        {f"{metric}, recorded": results.where(metric=f"{metric}_by_depth")},
        "depth",
        caption="Against the mean exit depth of the scored tokens. The oracle knows the answers.",
    )
    page.summary_table(
        {
            "threshold": recorded.where(metric="threshold"),
            f"recorded: {metric}": recorded.where(metric=metric),
            "recorded: scored depth": recorded.where(metric="mean_scored_depth"),
            f"exit: {metric}": real.where(metric=metric),
            "exit: scored depth": real.where(metric="mean_scored_depth"),
            "exit: depth of all tokens": real.where(metric="mean_depth"),
            "exit: seconds": real.where(metric="seconds"),
        }
    )
