"""Gives each condition the learning rate that suits it, by the same search for all."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from loopjax.errors import require
from loopjax.report.results import SEARCH, UNFINISHED, Results, Row, RunStatus
from loopjax.runs.metrics import read_metrics
from loopjax.studies.definition import Design, Run, Study

FOLDER, RATE = "search", "optimizer.learning_rate"
# No reported run has it.
SEED = 2**31 - 1


class Trial(NamedTuple):
    condition: str
    rate_factor: float
    rate: float


def with_best_rates(design: Design, run_study: Callable[[Study, dict], Results]) -> Results:
    """Sets the rate of each condition whose search has ended, and returns the losses found."""
    owners = {name: design.study.rate_from.get(name, name) for name in design.conditions}
    trials = {
        f"{name} x{factor:g}": Trial(name, factor, factor * design.run_config(name, 0)[RATE])
        for name in dict.fromkeys(owners.values())
        for factor in design.rate_factors
    }
    needed = {owners[name] for name, _ in design.asked}
    search = Study(
        design.config,
        {key: _overrides(design, trial) for key, trial in trials.items()},
        title=f"Search over the rate: {design.study.title}",
        default_conditions=tuple(key for key in trials if trials[key].condition in needed),
        measure=_last_loss,
    )
    found = run_study(search, {"seed": SEED})
    rows: list[Row] = []
    runs = {}
    for run in found.runs:
        if trial := trials.get(run.condition):
            runs[trial.condition] = RunStatus(trial.condition, SEED, SEARCH, run.hardware)
            if run.status != UNFINISHED:
                [loss] = found.where(condition=run.condition, metric="loss").values() or [math.nan]
                rows.append(
                    {"metric": "search_loss", "value": loss, "seed": SEED, **trial._asdict()}
                )
    for name, owner in owners.items():
        own = [row for row in rows if row["condition"] == owner]
        if len(own) == len(design.rate_factors):
            best = min(own, key=lambda row: (math.isnan(row["value"]), row["value"]))
            design.conditions[name] = {**design.conditions[name], RATE: best["rate"]}
    return dataclasses.replace(found, rows=rows, runs=list(runs.values()))


def keep_lengths(search: Design, finished: Mapping[str, int]) -> None:
    """A study that is extended keeps its rates, so its trials stay at the steps that they had."""
    by_owner = {trial.rpartition(" x")[0]: steps for trial, steps in finished.items()}
    for trial, keys in search.conditions.items():
        if steps := by_owner.get(trial.rpartition(" x")[0]):
            search.conditions[trial] = {**keys, "train.steps": steps}


def _overrides(design: Design, trial: Trial) -> dict[str, Any]:
    """It validates on examples that no reported run does, and scores no benchmark."""
    keys = {**design.conditions[trial.condition], RATE: trial.rate, "train.for_search": True}
    if design.run_config(trial.condition, 0).train.keep_best.startswith("eval/"):
        keys["train.keep_best"] = ""
    return keys


def _last_loss(model: Any, run: Run) -> Iterator[Row]:
    last = read_metrics(run.folder)[-1]
    require("valid/loss" in last, "A search over the rate needs a task that holds examples out.")
    yield {"metric": "loss", "value": last["valid/loss"]}
