"""One study on several tasks: a condition on another task has that task's name in front."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from loopjax.config import Condition, override
from loopjax.report.results import Results


def conditions_on(
    task: str, changes: Mapping[str, Any], models: Mapping[str, Condition]
) -> dict[str, Condition]:
    return {
        f"{task}_{name}": functools.partial(_changed, changes, model)
        for name, model in models.items()
    }


def _changed(changes: Mapping[str, Any], model: Condition, config: ConfigDict) -> dict[str, Any]:
    """A baseline is matched to the task's own model, and not to the study's."""
    return {**changes, **(model(override(config, changes)) if callable(model) else model)}


def results_on(results: Results, task: str, tasks: Collection[str]) -> Results:
    """The runs on one of `tasks`, or with no name on none of them, under their models' names."""

    def task_of(condition: str) -> str:
        return next((name for name in tasks if condition.startswith(f"{name}_")), "")

    conditions = {*results.distinct("condition"), *(run.condition for run in results.runs)}
    names = {each: each.removeprefix(f"{task}_") for each in conditions if task_of(each) == task}
    rows = [row for row in results.rows if row["condition"] in names]
    runs = [run for run in results.runs if run.condition in names]
    return dataclasses.replace(
        results,
        rows=[{**row, "condition": names[row["condition"]]} for row in rows],
        runs=[run._replace(condition=names[run.condition]) for run in runs],
    )
