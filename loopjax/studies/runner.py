"""Trains and measures a study's runs one after another, and reports all that have ended."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from loopjax.api import train
from loopjax.errors import require
from loopjax.folders import local_path, owning
from loopjax.report.page import Page
from loopjax.report.results import Results, RunStatus
from loopjax.studies import records
from loopjax.studies.definition import Design, Run, Study, find_study
from loopjax.training.trainer import Diverged

log = logging.getLogger("loopjax")


def study(
    source: Study | str | os.PathLike,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    report_only: bool = False,
) -> Results:
    """Runs a `Study`, or one named as `mealy:small` or `path/to/file.py[:size]`, in `workdir`.

    It writes `results.csv` and `report.html` for every run in the folder. Called again, it resumes.
    """
    design, folder = Design(find_study(source), overrides or {}), local_path(workdir)
    if report_only:
        require(records.stored_runs(folder), f"{folder} holds no runs of a study to report.")
    elif design.study.check:
        design.study.check(design.config, design.options)
    for name in ("results.csv", "report.html"):
        require(
            (folder / "runs").is_dir() or not (folder / name).exists(),
            f"{folder} is not a study, and its {name} would be lost. Name another folder.",
        )
    with owning(folder):
        _collect(design, folder)  # refuses a folder of other settings before any work
        runs = [records.locate(design, folder, *pair) for pair in design.asked]
        waiting = [] if report_only else [run for run in runs if not records.ended_record(run)]
        try:
            for number, run in enumerate(waiting, 1):
                log.info(
                    "Run %d of %d: %s, seed %d.", number, len(waiting), run.condition, run.seed
                )
                _carry_out(design.study, run)
                _collect(design, folder).write_csv(folder / "results.csv")
        finally:
            results = _collect(design, folder)
            if results.rows:
                _report(design.study, results, folder)
    return results


def _carry_out(study: Study, run: Run) -> None:
    hardware = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    records.write_record(run, "started")
    try:
        model = train(run.config, run.folder)
    except Diverged as error:
        cause = str(error).partition(". ")[0]
        log.warning("%s, seed %d diverged: %s.", run.condition, run.seed, cause)
        rows = [{"metric": "diverged", "value": 1}, {"metric": "learned", "value": 0}]
        records.write_record(run, "diverged", rows, hardware=hardware, cause=cause)
    else:
        records.write_record(run, "finished", study.measure(model, run), hardware=hardware)


def _collect(design: Design, folder: Path) -> Results:
    order = {name: index for index, name in enumerate(design.study.conditions)}
    pairs = {*design.asked, *records.stored_runs(folder)}
    rows, statuses = [], []
    for condition, seed in sorted(pairs, key=lambda pair: (order.get(pair[0], len(order)), pair)):
        if condition not in order:
            statuses.append(RunStatus(condition, seed, "no longer in the study"))
            continue
        record = records.ended_record(records.locate(design, folder, condition, seed))
        if not record:
            statuses.append(RunStatus(condition, seed, "not finished"))
            continue
        own = [
            {"condition": condition, "seed": seed, **row, "value": float(row["value"])}
            for row in record["rows"]
        ]
        failed = any(row["metric"] == "learned" and not row["value"] for row in own)
        status = "did not learn" if failed and record["status"] == "finished" else record["status"]
        statuses.append(
            RunStatus(condition, seed, status, record["hardware"], record.get("cause", ""))
        )
        rows += own
    return Results(rows, statuses, design.config)


def _report(study: Study, results: Results, folder: Path) -> None:
    results.write_csv(folder / "results.csv")
    page = Page(study.title, results, folder)
    study.report(results, page)
    log.info("%s", "\n".join([*page.statements, f"Report: {page.write()}"]))
