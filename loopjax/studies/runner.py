"""Works through a study's runs, and reports all that have ended."""

import collections
import contextlib
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from loopjax.config.run import parse_config, require_data
from loopjax.device_memory import explaining_memory
from loopjax.errors import require
from loopjax.limits import require_counts
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel import cores, hosts
from loopjax.parallel.jobs import side_by_side
from loopjax.report.page import REPORT_FILES, Page, has_study_report
from loopjax.report.results import Results
from loopjax.report.training import report_training
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path
from loopjax.studies import locks, rate_search, records
from loopjax.studies.collecting import collect, stored
from loopjax.studies.definition import Design, Run, Study, find_study, is_shipped
from loopjax.studies.measured import measured_digests
from loopjax.studies.one_run import carry_out
from loopjax.studies.same_inputs import require_inputs_unchanged

# A job of several only trains. The process that started the jobs then does both.
Work = Literal["train", "report", "both"]
Source = Study | str | os.PathLike

log = logging.getLogger("loopjax")


def study(
    source: Source,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    report_only: bool = False,
    jobs: int = 1,
) -> Results:
    """Runs a study, and writes `results.csv` and `report.html` for every run in its folder.

    Called again, it resumes. With a greater `train.steps`, it extends the runs that have finished.
    Other processes, on any machine that sees the folder, may work on the same study meanwhile.

    Args:
        source: A `Study`, or one named as `mealy:small` or `path/to/file.py[:size]`.
        workdir: The study's folder.
        overrides: Dotted training keys, or `seed`, `seeds`, `conditions`, `rate_factors` and
            `measure.*`.
        report_only: Whether to report the runs in the folder, and train nothing.
        jobs: How many runs train side by side, each on its share of the cores or the devices.
    """
    require_counts(1, jobs=jobs)
    require(jobs == 1 or not report_only, "jobs has no effect on a report alone. Leave it out.")
    arguments = source, os.fspath(workdir), dict(overrides or {})
    if jobs > 1:
        side_by_side(jobs, _work_on, (*arguments, "train"))
    # This also takes up any run that a job left, and raises any error that stopped one.
    return _work_on(*arguments, "report" if report_only else "both")


@without_mesh()
@explaining_memory("Lower the sizes under measure., or those of the model.")
def _work_on(source: Source, workdir: str, overrides: Mapping[str, Any], work: Work) -> Results:
    cores.make_devices()
    with hosts.together():
        design = Design(find_study(source), overrides, is_shipped(source))
    return _study(design, as_path(workdir), work)


def _study(design: Design, folder: Path, work: Work) -> Results:
    def search(study: Study, seed: dict[str, Any]) -> Results:
        """Its conditions are this study's, which have been checked."""
        trials, own = Design(study, seed, True), folder / rate_search.FOLDER
        rate_search.keep_lengths(trials, records.finished_steps(own))
        return _study(trials, own, work)

    with hosts.together():
        records.keep_as_begun(design, folder)
        if hosts.is_first():
            _check(design, folder, work == "report")
    if design.rate_factors:
        design.search = rate_search.with_best_rates(design, folder, search)
    waiting = _waiting(design, folder, work == "report")
    try:
        _work_through(design, waiting, folder)
    finally:
        results = _report(design, folder) if hosts.is_first() and work != "train" else None
    hosts.exchange()
    return results or collect(design, folder)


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
    with locks.writing(folder):
        is_ours = bool(records.stored_runs(folder)) or has_study_report(folder)
        require_nothing_lost(folder, REPORT_FILES, "a study", is_ours)


def _waiting(design: Design, folder: Path, report_only: bool) -> list[Run]:
    """The runs that have work left. A folder of other settings is refused before any of it."""
    with hosts.together():
        runs = [records.locate(design, folder, *pair) for pair in design.asked]
        todo = []
        if hosts.is_first():
            design.measured = {} if report_only else measured_digests(design)
            collect(design, folder)
            require_inputs_unchanged(stored(design, folder), [] if report_only else runs, True)
            ended = [records.ended_record(run, design.measured) for run in runs]
            todo = [n for n, record in enumerate(ended) if not record]
            _note_shorter(design, folder, [] if report_only else design.asked)
    hosts.require_same(
        {"The list of runs": design.asked, "--report-only": report_only},
        "Run the same command on every host, or pass --num-processes 1 for separate studies.",
    )
    return [] if report_only else [runs[n] for n in hosts.exchange(todo)[0]]


def _note_shorter(design: Design, folder: Path, asked: list[tuple[str, int]]) -> None:
    for run in stored(design, folder):
        if (run.condition, run.seed) not in asked and (steps := records.finished_earlier(run)):
            log.info(
                f"{run.condition}, seed {run.seed} finished at {steps} steps, so it is left out of "
                f"the report until it is run with train.steps={run.config.train.steps}."
            )


def _work_through(design: Design, runs: list[Run], folder: Path) -> None:
    """A run that another process has is waited for last, and taken up if that process has died."""
    queue, began = collections.deque((n, False) for n in range(len(runs))), time.monotonic()
    while queue:
        index, waits = queue.popleft()
        run = runs[index]
        with contextlib.ExitStack() as held:
            with hosts.together():
                is_ours = has_ended = False
                if hosts.is_first():
                    is_ours = held.enter_context(locks.claiming(run.folder, waits))
                    has_ended = bool(records.ended_record(run, design.measured))
            is_ours, has_ended = hosts.exchange([is_ours, has_ended])[0]
            if is_ours and not has_ended:
                _announce(run, index, len(runs), time.monotonic() - began)
                carry_out(design, run, folder)
            elif not has_ended:
                queue.append((index, True))


def _announce(run: Run, done: int, count: int, seconds: float) -> None:
    minutes = seconds / max(done, 1) * (count - done) / 60
    pace = f" At this pace, about {minutes:,.0f} minutes are left." if minutes >= 1.5 else ""
    log.info(f"Run {done + 1} of {count}: {run.condition}, seed {run.seed}.{pace}")


def _report(design: Design, folder: Path) -> Results:
    with locks.writing(folder):
        if not (results := collect(design, folder)).rows:
            return results
        return publish(design.study, results, folder)


def publish(study: Study, results: Results, folder: Path) -> Results:
    """Writes the study's rows and its report."""
    results.write_csv(folder / "results.csv")
    page = Page(study.title, results, folder)
    study.report(results, page)
    report_training(results, page)
    return page.publish()
