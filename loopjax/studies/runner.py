"""Trains and measures a study's runs one after another, and reports all that have ended."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from loopjax.api import train
from loopjax.config.origins import Origin, as_config, origins_of
from loopjax.config.overrides import override
from loopjax.config.run import parse_config, require_data
from loopjax.device_memory import explaining_memory
from loopjax.errors import require
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel import cores, hosts
from loopjax.report.levelling import Curve
from loopjax.report.page import REPORT_FILES, Page, has_study_report
from loopjax.report.results import RETIRED, UNFINISHED, Cost, Results, RunStatus
from loopjax.report.training import report_training
from loopjax.runs.continuation import matches
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import read_metrics
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path, owning
from loopjax.studies import rate_search, records
from loopjax.studies.costs import cost_of
from loopjax.studies.definition import Design, Run, Study, find_study, is_shipped
from loopjax.studies.measured import measured_digests
from loopjax.studies.same_inputs import (
    require_inputs_unchanged,
    require_not_trained_on,
    require_same_inputs,
)
from loopjax.training.trainer import Diverged

DIVERGED_ROWS = ({"metric": "diverged", "value": 1}, {"metric": "learned", "value": 0})
# The points of a run's curve. Each scores `eval.tasks` too, so a run with those has fewer.
VALIDATIONS, WITH_BENCHMARKS = 20, 5

log = logging.getLogger("loopjax")


@without_mesh()
@explaining_memory("Lower the sizes under measure., or those of the model.")
def study(
    source: Study | str | os.PathLike,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    report_only: bool = False,
) -> Results:
    """Runs a study, and writes `results.csv` and `report.html` for every run in its folder.

    Called again, it resumes. With a greater `train.steps`, it extends the runs that have finished.

    Args:
        source: A `Study`, or one named as `mealy:small` or `path/to/file.py[:size]`.
        workdir: The study's folder.
        overrides: Dotted training keys, or `seed`, `seeds`, `conditions`, `rate_factors` and
            `measure.*`.
        report_only: Whether to report the runs in the folder, and train nothing.
    """
    cores.make_devices()
    with hosts.together():
        design = Design(find_study(source), overrides or {}, is_shipped(source))
    return _study(design, as_path(workdir), report_only)


def _study(design: Design, folder: Path, report_only: bool) -> Results:
    def search(study: Study, seed: dict[str, Any]) -> Results:
        """Its conditions are this study's, which have been checked."""
        trials, own = Design(study, seed, True), folder / rate_search.FOLDER
        rate_search.keep_lengths(trials, records.finished_steps(own))
        return _study(trials, own, report_only)

    with contextlib.ExitStack() as held:
        with hosts.together():
            records.keep_as_begun(design, folder)
            if hosts.is_first():
                _check(design, folder, report_only)
                held.enter_context(owning(folder))
        if design.rate_factors:
            design.search = rate_search.with_best_rates(design, folder, search)
        with hosts.together():
            runs = [records.locate(design, folder, *pair) for pair in design.asked]
            todo = []
            if hosts.is_first():
                design.measured = {} if report_only else measured_digests(design)
                _collect(design, folder)  # refuses a folder of other settings before any work
                require_inputs_unchanged(_stored(design, folder), [] if report_only else runs, True)
                ended = [records.ended_record(run, design.measured) for run in runs]
                todo = [n for n, record in enumerate(ended) if not record]
                _note_shorter(design, folder, [] if report_only else design.asked)
        hosts.require_same(
            {"The list of runs": design.asked, "--report-only": report_only},
            "Run the same command on every host, or pass --num-processes 1 for separate studies.",
        )
        waiting = [] if report_only else [runs[n] for n in hosts.exchange(todo)[0]]
        try:
            began = time.monotonic()
            for done, run in enumerate(waiting):
                minutes = (time.monotonic() - began) / max(done, 1) * (len(waiting) - done) / 60
                text = f"Run {done + 1} of {len(waiting)}: {run.condition}, seed {run.seed}."
                if minutes >= 1.5:
                    text += f" At this pace, about {minutes:,.0f} minutes are left."
                log.info(text)
                _carry_out(design, run, folder)
        finally:
            if hosts.is_first() and (results := _collect(design, folder)).rows:
                results.write_csv(folder / "results.csv")
                page = Page(design.study.title, results, folder)
                design.study.report(results, page)
                report_training(results, page)
                results = page.publish()
        hosts.exchange()
        return results if hosts.is_first() else _collect(design, folder)


def _check(design: Design, folder: Path, report_only: bool) -> None:
    has_runs = bool(records.stored_runs(folder))
    if report_only:
        require(has_runs, f"{folder} holds no runs of a study to report.")
    else:
        if design.study.check:
            design.study.check(design.config, design.options)
        for pair in design.asked:
            if not (run := records.locate(design, folder, *pair)).folder.exists():
                require_data(parse_config(run.config))
    require_nothing_lost(folder, REPORT_FILES, "a study", has_runs or has_study_report(folder))


def _note_shorter(design: Design, folder: Path, asked: list[tuple[str, int]]) -> None:
    for run in _stored(design, folder):
        if (run.condition, run.seed) not in asked and (steps := records.finished_earlier(run)):
            log.info(
                f"{run.condition}, seed {run.seed} finished at {steps} steps, so it is left out of "
                f"the report until it is run with train.steps={run.config.train.steps}."
            )


def _carry_out(design: Design, run: Run, folder: Path) -> None:
    """All hosts train. The first measures its own copy, so a measure is written for one host."""
    kind = jax.devices()[0].device_kind
    details: dict[str, Any] = {"hardware": f"{cores.device_count()} x {kind}"}
    with hosts.together():
        if hosts.is_first():
            require_inputs_unchanged(_stored(design, folder), [run], with_code=False)
            require(
                "train.for_search" not in design.pinned[run.condition],
                f"The search in {folder} chooses rates by the reported data, so it cannot go on. "
                "Name another folder for the study.",
            )
    with hosts.together(), _owning(run):
        if hosts.is_first():
            saved = RunFolder(run.folder)
            saved.require_free()
            require(
                saved.newest_step() <= run.config.train.steps,
                f"{run.folder} has trained past train.steps={run.config.train.steps}. Raise that.",
            )
            require_not_trained_on(run)
            if steps := records.finished_earlier(run):
                kept = saved.latest_checkpoint()
                how = "from its checkpoint" if kept else "from step 0, as it has no checkpoint"
                log.info(
                    f"Extending it from {steps} to {run.config.train.steps} steps, {how}. "
                    f"What it measured at {steps} stays in its {records.FILE}."
                )
            records.write_record(run, "started")
    try:
        config = override(_to_train(_validating(run)), _date(design, run, folder))
        model = hosts.own_copy(train(config, run.folder))
    except Diverged as error:
        details["cause"] = str(error).partition(". ")[0]
        log.warning("%s, seed %d diverged: %s.", run.condition, run.seed, details["cause"])
    with hosts.together(), _owning(run):
        if hosts.is_first():
            if "cause" in details:
                records.write_record(run, "diverged", DIVERGED_ROWS, **details)
            else:
                details |= {"cost": cost_of(model, run)._asdict(), "measured": design.measured}
                details["curve"] = _curve(run)
                records.write_record(run, "finished", design.study.measure(model, run), **details)
            _collect(design, folder).write_csv(folder / "results.csv")


def _owning(run: Run) -> contextlib.AbstractContextManager[None]:
    """`train` owns the folder only while it trains, and another command may be aimed at it."""
    return owning(run.folder) if hosts.is_first() else contextlib.nullcontext()


def _validating(run: Run) -> Run:
    """Unless its config says how often to validate, it does so often enough to draw a curve."""
    if run.config.train.validate_every:
        return run
    count = WITH_BENCHMARKS if run.config.eval.tasks else VALIDATIONS
    every = {"train.validate_every": math.ceil(run.config.train.steps / count)}
    config = as_config(override(run.config, every), dict.fromkeys(every, Origin.INHERITED))
    return run._replace(config=config)


def _curve(run: Run) -> Curve:
    """At the best depth of each validation, since a gate may leave the last loop untrained."""
    points = []
    for row in read_metrics(run.folder):
        if losses := [loss for key, loss in row.items() if key.startswith("valid/loss_at_")]:
            points.append((row["step"], min(filter(math.isfinite, losses))))
    return points


def _to_train(run: Run) -> ConfigDict:
    """A result is recorded under the study's settings, so no saved value may stand in for one."""
    if not (step := RunFolder(run.folder).newest_step()):
        return run.config
    origins = origins_of(run.config)
    for key, origin in origins.items():
        if not matches(key, (*records.INCIDENTAL, "init.loops")):
            origins[key] = max(origin, Origin.LISTED)
        elif step == run.config.train.steps:  # It is only to be measured again.
            origins[key] = Origin.DEFAULT
    return as_config(run.config, origins)


def _date(design: Design, run: Run, folder: Path) -> dict[str, str]:
    """If a chat template writes the date, runs that begin on later days take the first's."""
    if run.config.task.kind != "answers" or run.config.data.date:
        return {}
    for other in (run, *_stored(design, folder)):
        is_alike = all(other.config[k] == run.config[k] for k in ("init.source", "data.tokenizer"))
        if is_alike and (saved := RunFolder(other.folder)).record_file.exists():
            date = saved.record()["config"]["data"].get("date")
            return {"data.date": date} if date else {}
    return {}


def _stored(design: Design, folder: Path) -> list[Run]:
    return [
        records.locate(design, folder, condition, seed)
        for condition, seed in records.stored_runs(folder)
        if condition in design.conditions
    ]


def _collect(design: Design, folder: Path) -> Results:
    order = {name: index for index, name in enumerate(design.study.conditions)}
    pairs = {*design.asked, *records.stored_runs(folder)}
    rows, statuses, measured = [], [], {}
    for condition, seed in sorted(pairs, key=lambda pair: (order.get(pair[0], len(order)), pair)):
        if condition not in order:
            statuses.append(RunStatus(condition, seed, RETIRED))
            continue
        run = records.locate(design, folder, condition, seed)
        if not (record := records.ended_record(run, design.measured)):
            statuses.append(RunStatus(condition, seed, UNFINISHED))
            continue
        measured[condition, seed] = record.get("measured", {})
        own = [
            {"condition": condition, "seed": seed, **row, "value": float(row["value"])}
            for row in record["rows"]
        ]
        failed = any(row["metric"] == "learned" and not row["value"] for row in own)
        status = "did not learn" if failed and record["status"] == "finished" else record["status"]
        hardware, cause, cost = record["hardware"], record.get("cause", ""), record.get("cost", {})
        earlier = map(int, record.get("earlier", ()))
        shorter = tuple(steps for steps in earlier if steps < record["settings"][records.STEPS])
        curve = tuple((step, loss) for step, loss in record.get("curve", ()))
        statuses.append(
            RunStatus(condition, seed, status, hardware, cause, Cost(**cost), shorter, curve)
        )
        rows += own
    require_same_inputs(_stored(design, folder), measured)
    return Results([*rows, *design.search.rows], [*statuses, *design.search.runs], design.config)
