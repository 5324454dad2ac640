"""Gives each condition the learning rate that suits it, by the same search for all."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.errors import require
from loopjax.report.rates import best_rate
from loopjax.report.results import SEARCH, UNFINISHED, Results, Row, RunStatus
from loopjax.runs.metrics import read_metrics
from loopjax.studies import records
from loopjax.studies.definition import Design, Run, Study

FOLDER, RATE = "search", "optimizer.learning_rate"
# No reported run has it.
SEED = 2**31 - 1
# The most trials that a condition's search adds, beyond the ends of `rate_factors`.
MOST_WIDENINGS = 6


class Trial(NamedTuple):
    condition: str
    rate_factor: float
    rate: float

    @property
    def name(self) -> str:
        return f"{self.condition} x{self.rate_factor:g}"


RunStudy = Callable[[Study, dict], Results]


def with_best_rates(design: Design, folder: Path, run_study: RunStudy) -> Results:
    """Sets the rate of each condition whose search has ended, and returns the losses found."""
    owners = {name: design.study.rate_from.get(name, name) for name in design.conditions}
    rates = {name: design.run_config(name, 0)[RATE] for name in owners.values()}
    trials = [Trial(name, x, x * rates[name]) for name in rates for x in design.rate_factors]
    needed = {owners[name] for name, _ in design.asked}
    # Runs that have begun keep their rate, so their search goes no further than it did.
    settled = {owners.get(name) for name, _ in records.stored_runs(folder)}
    ended = records.finished_steps(folder / FOLDER)

    while True:
        found, losses = _try(design, trials, needed, run_study)
        best, further = {}, []
        for name in rates:
            own = sorted(trial for trial in trials if trial.condition == name)
            if not all(trial in losses for trial in own):
                continue
            rate = best_rate({trial.rate: losses[trial] for trial in own})
            best[name] = next(trial for trial in own if trial.rate == rate)
            beyond = _beyond(own, best[name])
            is_wide = len(own) >= len(design.rate_factors) + MOST_WIDENINGS
            if beyond and not is_wide and (name not in settled or beyond.name in ended):
                further.append(beyond)
        if not further:
            break
        trials += further

    for name, owner in owners.items():
        if owner in best:
            design.conditions[name] = {**design.conditions[name], RATE: best[owner].rate}
    rows: list[Row] = [
        {"metric": "search_loss", "value": loss, "seed": SEED, **trial._asdict()}
        for trial, loss in losses.items()
    ]
    owner_of = {trial.name: trial.condition for trial in trials}
    hardware = {owner_of[x.condition]: x.hardware for x in found.runs if x.condition in owner_of}
    runs = [RunStatus(name, SEED, SEARCH, own) for name, own in hardware.items()]
    return dataclasses.replace(found, rows=rows, runs=runs)


def _try(
    design: Design, trials: list[Trial], needed: set[str], run_study: RunStudy
) -> tuple[Results, dict[Trial, float]]:
    """Also the loss of each trial that has ended, which is NaN if it diverged."""
    search = Study(
        design.config,
        {trial.name: _overrides(design, trial) for trial in trials},
        title=f"Search over the rate: {design.study.title}",
        default_conditions=tuple(trial.name for trial in trials if trial.condition in needed),
        measure=_last_loss,
    )
    found, losses = run_study(search, {"seed": SEED}), {}
    ended = {run.condition for run in found.runs if run.status != UNFINISHED}
    for trial in trials:
        if trial.name in ended:
            own = found.where(condition=trial.name, metric="loss")
            [losses[trial]] = own.values() or [math.nan]
    return found, losses


def _beyond(trials: list[Trial], best: Trial) -> Trial | None:
    """If the best is at an end of the rising `trials`: the next, as far on as its neighbour is."""
    if len(trials) < 2 or best not in (trials[0], trials[-1]):
        return None
    neighbour = trials[1] if best == trials[0] else trials[-2]
    ratio = best.rate_factor / neighbour.rate_factor
    return Trial(best.condition, best.rate_factor * ratio, best.rate * ratio)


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
    require("valid/loss" in last, "A learning-rate search needs a task that holds examples out.")
    yield {"metric": "loss", "value": last["valid/loss"]}
