"""Keeps a study from pooling runs whose inputs differ, as when a file changes between two seeds."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from loopjax.api import inputs_now
from loopjax.config.run import EvalConfig, parse_config
from loopjax.data.sources import split_names
from loopjax.errors import require
from loopjax.runs.continuation import matches
from loopjax.runs.folder import RunFolder, as_json, flatten
from loopjax.runs.inputs import TEACHER_SETTINGS, Inputs
from loopjax.runs.locations import PATH_KEYS
from loopjax.settings import build
from loopjax.storage.paths import owning
from loopjax.studies import locks, records
from loopjax.studies.definition import Run
from loopjax.studies.measured import BENCHMARKS
from loopjax.tasks.kinds import EXAMPLE_TASKS, TEXT_TASKS
from loopjax.training.start import start_from
from loopjax.training.tasks import make_task

REMEDY = "Restore what has changed, name another folder, or delete the runs that differ."

# The settings that choose an input. Runs that agree in them must agree in its content.
_DATA_KEYS = ("data.*", "task.*", "init.source", "eval.tasks", "train.for_search")
_CHOSEN_BY = {
    "init.source": ("init.source",),
    "train.teacher": ("train.teacher",),
    TEACHER_SETTINGS: ("train.teacher",),
    "eval.tasks": ("eval.tasks", "eval.shots", "data.field", "data.format", "data.separator"),
}


def require_inputs_unchanged(stored: Iterable[Run], asked: Sequence[Run], with_code: bool) -> None:
    """Reads again what trained runs share with those `asked` for. The rest may be elsewhere."""
    shared, checked = {name for run in asked for name in _named_by(run)}, set()
    for run in stored:
        saved = records.inputs_of(run)
        if not (saved.inputs and (_named_by(run) & shared or records.has_moved(run))):
            continue
        records.require_same_start(run)
        has_code = with_code and bool(saved.code)
        alike = (*(_choice(run, name) for name in saved.inputs), has_code and run.condition)
        if alike in checked:
            continue
        with locks.claiming(run.folder, waits=False) as is_free:
            if not is_free:  # Whoever trains it checks it.
                continue
            with owning(run.folder):  # Its prepared text may be written again.
                changed = saved.differences(inputs_now(run.config, run.folder, has_code))
        checked.add(alike)
        require(
            not changed,
            f"{run.folder} was made on different data or code from what a new run would use "
            f"({' and '.join(changed)}), so new runs cannot be compared with it. {REMEDY} To "
            "report the existing runs as they are, use --report-only.",
        )


def require_same_inputs(
    runs: Iterable[Run], measured: Mapping[tuple[str, int], Mapping[str, str]]
) -> None:
    """From the runs' records alone, which may have come from several machines."""
    first: dict[tuple[str, str], tuple[Run, Inputs]] = {}
    for run in runs:
        saved = records.inputs_of(run)
        scored = measured.get((run.condition, run.seed), {}).get(BENCHMARKS)
        parts = {
            (name, _choice(run, name, by_seed=True)): Inputs({name: digest}, {})
            for name, digest in saved.inputs.items()
        }
        parts["code", run.condition] = Inputs({}, saved.code)
        if scored:
            parts[BENCHMARKS, ""] = Inputs({BENCHMARKS: scored}, {})
        for group, own in parts.items():
            if own.inputs or own.code:
                other, theirs = first.setdefault(group, (run, own))
                changed = " and ".join(theirs.differences(own))
                require(
                    not changed,
                    f"{other.folder} and {run.folder} were made on different data or code "
                    f"({changed}). {REMEDY}",
                )


def require_not_trained_on(run: Run) -> None:
    """Refuses `measure.tasks` that are in the training data. A run holds out only `eval.tasks`."""
    config, folder = parse_config(run.config), RunFolder(run.folder)
    asked = build(EvalConfig, "measure", {"tasks": run.options.get("tasks") or ()}).tasks
    others = [task for task in asked if task not in config.eval.tasks]
    if config.task.kind not in TEXT_TASKS or not others:
        return
    tokenizer = start_from(config, None)[1].tokenizer if config.init.source else None
    wider = dataclasses.replace(config.eval, tasks=(*config.eval.tasks, *others))
    _, task = make_task(config, folder, tokenizer)
    _, apart = make_task(dataclasses.replace(config, eval=wider), folder, task.tokenizer)
    require(
        apart.fingerprint == task.fingerprint,
        "data.train holds examples that are also scored by measure.tasks "
        f"({', '.join(others)}). Name those tasks in eval.tasks instead, which keeps them "
        "out of training, or train on other data.",
    )


def _named_by(run: Run) -> set[str]:
    settings = flatten(run.config.to_dict())
    names = {name for key in PATH_KEYS for name in split_names(settings[key] or ())}
    return names if settings["data.train"] else names | {str(settings["task.kind"])}


def _choice(run: Run, name: str, by_seed: bool = False) -> str:
    keys = _CHOSEN_BY.get(name, _DATA_KEYS)
    if name in ("data.train", "data.valid"):
        if run.config.task.kind in EXAMPLE_TASKS:  # Examples that do not fit a row are left out.
            keys += ("train.length", "model.context")
        elif by_seed and run.config.task.kind not in TEXT_TASKS:  # A seed may draw the examples.
            keys += ("seed",)
    settings = flatten(as_json(run.config))
    return json.dumps({key: x for key, x in settings.items() if matches(key, keys)}, sort_keys=True)
