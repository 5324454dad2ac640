"""A study's results in two small files, from which its report can be made again."""

import csv
import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from loopjax.errors import require, unknown
from loopjax.report.results import RETIRED, UNFINISHED, Cost, Results, Row, RunStatus
from loopjax.runs.folder import as_json
from loopjax.storage.formats import Format
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import write_whole
from loopjax.studies.definition import Design, find_study
from loopjax.studies.runner import study

FORMAT = Format("loopjax.kept", 1, "a study's kept settings")
ROWS, SETTINGS = "results.csv", "settings.json"
DIGITS = 6
# The folders of an absolute path say nothing on another machine.
_FOLDERS = re.compile(r'(?<=["=,(])/(?:[^/",=]+/)+')


def keep(
    source: str,
    workdir: Path,
    overrides: Mapping[str, Any],
    folder: Path,
    without: Collection[str] = (),
    adds: bool = False,
) -> None:
    """Keeps the runs that have ended in `workdir`, less the rows of the metrics `without`.

    With `adds`, they are further conditions of the study that the folder already keeps.
    """
    require_nothing_lost(folder, (ROWS, SETTINGS), "kept results", (folder / SETTINGS).exists())
    results = study(source, workdir, overrides, report_only=True)
    for metric in without:
        if metric not in results.distinct("metric"):
            raise unknown("metric", metric, results.distinct("metric"))
    design = Design(find_study(source), overrides)
    runs = [run for run in results.runs if run[2] not in (UNFINISHED, RETIRED)]
    rows: list[Row] = [
        {key: _rounded(cell) for key, cell in row.items()}
        for row in results.rows
        if row["metric"] not in without
    ]
    settings = {
        **FORMAT.marked(),
        "study": source,
        "overrides": dict(overrides),
        "config": results.config,
        "measure": design.options,
        "conditions": {run.condition: design.conditions[run.condition] for run in runs},
        "text_columns": sorted({k for row in rows for k, v in row.items() if isinstance(v, str)}),
        "runs": list(map(_written, runs)),
    }
    if adds:
        settings = _joined(folder, settings)
        rows = [*read_kept(folder)[1].rows, *rows]
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / SETTINGS, _FOLDERS.sub("", json.dumps(as_json(settings), indent=1)) + "\n")
    # With no runs, the costs are not repeated on every row.
    dataclasses.replace(results, rows=rows, runs=()).write_csv(folder / ROWS)


def _joined(folder: Path, new: Mapping[str, Any]) -> dict[str, Any]:
    old = _settings(folder)
    twice = sorted(old["conditions"].keys() & new["conditions"].keys())
    require(old["study"] == new["study"], f"{folder} keeps another study, {old['study']}.")
    require(not twice, f"{folder} already keeps {', '.join(twice)}. Add other conditions only.")
    return old | {
        "added_overrides": [*old.get("added_overrides", ()), new["overrides"]],
        "conditions": old["conditions"] | new["conditions"],
        "text_columns": sorted({*old["text_columns"], *new["text_columns"]}),
        "runs": old["runs"] + new["runs"],
    }


def _settings(folder: Path) -> dict[str, Any]:
    require((folder / SETTINGS).is_file(), f"{folder} holds no kept results: it lacks {SETTINGS}.")
    return FORMAT.checked(json.loads((folder / SETTINGS).read_text("utf-8")), folder / SETTINGS)


def read_kept(folder: Path) -> tuple[str, Results]:
    """The study's name, and its results."""
    settings = _settings(folder)

    def parsed(key: str, cell: str) -> Any:
        if key in settings["text_columns"]:
            return re.sub(r"^'(?=\s*[=+@-])", "", cell)
        return int(cell) if cell.lstrip("-").isdecimal() else float(cell)

    with (folder / ROWS).open(encoding="utf-8", newline="") as file:
        rows = [
            {key: parsed(key, cell) for key, cell in row.items() if cell}
            | {"value": float(row["value"] or math.nan)}
            for row in csv.DictReader(file)
        ]
    runs = list(map(_read, settings["runs"]))
    return settings["study"], Results(rows, runs, ConfigDict(settings["config"]))


def _written(run: RunStatus) -> dict[str, Any]:
    """The curve is one line of text, where JSON would give each number a line."""
    curve = " ".join(f"{step}:{loss:.{DIGITS}g}" for step, loss in run.curve)
    return run._asdict() | {"cost": run.cost._asdict(), "curve": curve}


def _read(run: dict[str, Any]) -> RunStatus:
    points = (point.split(":") for point in run.get("curve", "").split())
    curve = tuple((int(step), float(loss)) for step, loss in points)
    cost, extended = Cost(**run["cost"]), tuple(run["extended_from"])
    return RunStatus(**run)._replace(cost=cost, extended_from=extended, curve=curve)


def _rounded(cell: Any) -> Any:
    if isinstance(cell, float) and not cell.is_integer():
        return float(f"{cell:.{DIGITS}g}")
    return cell
