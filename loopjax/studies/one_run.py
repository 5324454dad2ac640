"""Trains and measures one run of a study."""

import contextlib
import logging
import math
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from loopjax.api import train
from loopjax.config.origins import Origin, as_config, origins_of
from loopjax.config.overrides import override
from loopjax.errors import require
from loopjax.parallel import cores, hosts
from loopjax.report.levelling import Curve
from loopjax.runs.continuation import matches
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import read_metrics
from loopjax.storage.paths import owning
from loopjax.studies import locks, records
from loopjax.studies.collecting import collect, stored
from loopjax.studies.costs import cost_of
from loopjax.studies.definition import Design, Run
from loopjax.studies.same_inputs import require_inputs_unchanged, require_not_trained_on
from loopjax.tasks.kinds import EXAMPLE_TASKS
from loopjax.training.trainer import Diverged

DIVERGED_ROWS = ({"metric": "diverged", "value": 1}, {"metric": "learned", "value": 0})
# The points of a run's curve. Each scores `eval.tasks` too, so a run with those has fewer.
VALIDATIONS, WITH_BENCHMARKS = 20, 5

log = logging.getLogger("loopjax")


def carry_out(design: Design, run: Run, folder: Path) -> None:
    """All hosts train. The first measures its own copy, so a measure is written for one host."""
    kind = jax.devices()[0].device_kind
    details: dict[str, Any] = {"hardware": f"{cores.device_count()} x {kind}"}
    with hosts.together():
        if hosts.is_first():
            require_inputs_unchanged(stored(design, folder), [run], with_code=False)
            require(
                "train.for_search" not in design.pinned[run.condition],
                f"The search in {folder} chose learning rates on the data that the study reports, "
                "so it cannot be continued. Name another folder for the study.",
            )
    with hosts.together(), _owning(run):
        if hosts.is_first():
            saved = RunFolder(run.folder)
            saved.require_free()
            require(
                saved.newest_step() <= run.config.train.steps,
                f"{run.folder} has trained past train.steps={run.config.train.steps}. Raise "
                "train.steps.",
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
            with locks.writing(folder):
                collect(design, folder).write_csv(folder / "results.csv")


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
    if run.config.task.kind not in EXAMPLE_TASKS or run.config.data.date:
        return {}
    for other in (run, *stored(design, folder)):
        is_alike = all(other.config[k] == run.config[k] for k in ("init.source", "data.tokenizer"))
        if is_alike and (saved := RunFolder(other.folder)).record_file.exists():
            date = saved.record()["config"]["data"].get("date")
            return {"data.date": date} if date else {}
    return {}
