"""A study's folder: a run folder for each condition and seed, each with a `result.json`.

A run's folder is all there is to know of it, so folders from several machines can be put together.
"""

import fnmatch
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from loopjax.config.overrides import override
from loopjax.config.run import parse_config
from loopjax.data.files import parse_json
from loopjax.errors import UserError, require
from loopjax.report.results import Row
from loopjax.runs import recipes
from loopjax.runs.folder import DIGESTS, WHEN_ABSENT, RunFolder, as_json, flatten
from loopjax.storage.formats import Format
from loopjax.storage.paths import write_whole
from loopjax.studies.definition import Design, Run

FORMAT = Format("loopjax.result", 1, "a loopjax result")
FILE = "result.json"
STEPS = "train.steps"

# These change how a run is carried out, and not what it finds.
INCIDENTAL = (
    "mesh.*",
    "model.attention",
    "model.remat",
    "train.micro_batches",
    "train.memory_budget",
    "train.tuned",
    "train.*_every",
    "train.keep_*",
    "train.profile_steps",
)

Record = dict[str, Any]


def locate(design: Design, workdir: Path, condition: str, seed: int) -> Run:
    name = re.sub(r"^\.|\.$", "%2E", quote(condition, safe="=+"))
    folder = workdir / "runs" / name / f"seed_{seed}"
    return Run(condition, seed, design.run_config(condition, seed), design.options, folder)


def _stored(workdir: Path) -> Iterable[Record]:
    return filter(None, (_read(path) for path in sorted(workdir.glob(f"runs/*/seed_*/{FILE}"))))


def stored_runs(workdir: Path) -> list[tuple[str, int]]:
    return list(dict.fromkeys((each["condition"], each["seed"]) for each in _stored(workdir)))


def keep_as_begun(design: Design, workdir: Path, source: Any, asked: Collection[str]) -> None:
    """Gives `design` the earlier recipe, if any, of the folder's runs. New runs follow it too."""
    begun = {
        name: recipes.as_begun(design.run_config(name, 0), record["settings"], source, asked)
        for record in _stored(workdir)
        if (name := record["condition"]) in design.conditions
    }
    if not any(begun.values()):
        return
    now = {name: flatten(as_json(design.run_config(name, 0))) for name in design.conditions}

    def inherited(settings: Mapping[str, Any]) -> dict[str, Any]:
        """The earlier value of each key that these settings share with a run of their task."""
        return {
            key: old
            for name, own in begun.items()
            for key, old in own.items()
            if all(settings.get(each) == now[name][each] for each in (key, "task.kind"))
        }

    recipes.tell({key: old for own in begun.values() for key, old in own.items()})
    design.config = override(design.config, inherited(flatten(as_json(design.config))))
    for name, condition in design.conditions.items():
        design.conditions[name] = {**condition, **begun.get(name, inherited(now[name]))}


def write_record(run: Run, status: str, rows: Iterable[Row] = (), **details: Any) -> None:
    """`status` is `started`, `finished` or `diverged`. What a shorter run measured is kept."""
    old = _read(run.folder / FILE) or {}
    earlier = old.get("earlier", {})
    if steps := _shorter(old, run):
        earlier[str(steps)] = {key: old.get(key) for key in ("options", "cost", "rows")}
    record = {
        **FORMAT.marked(),
        "condition": run.condition,
        "seed": run.seed,
        "status": status,
        **details,
        "data": digests_of(run),
        "settings": _settings(run),
        "options": as_json(run.options.to_dict()),
        "rows": [_plain(row) for row in rows],
        "earlier": earlier,
    }
    run.folder.mkdir(parents=True, exist_ok=True)
    write_whole(run.folder / FILE, json.dumps(record) + "\n")


def finished_earlier(run: Run) -> int | None:
    """The steps at which the run has finished, if it is now asked for more."""
    return _shorter(_read(run.folder / FILE) or {}, run)


def _shorter(record: Record, run: Run) -> int | None:
    steps = record["settings"][STEPS] if record.get("status") == "finished" else None
    return steps if steps and steps < run.config.train.steps else None


def digests_of(run: Run) -> dict[str, str]:
    """Those of the data that trained it. The result has them too, as it may be all that is kept."""
    folder = RunFolder(run.folder)
    if folder.record_file.exists() and folder.latest_checkpoint():
        return {key: digest for key, digest in folder.record().items() if key in DIGESTS}
    result = _read(run.folder / FILE) or {}
    return result.get("data", {}) if result.get("status") == "finished" else {}


def ended_record(run: Run) -> Record | None:
    """The run's record, unless work is left. Raises UserError if it had other settings."""
    if not (record := _read(run.folder / FILE)):
        return None
    saved = WHEN_ABSENT | record["settings"]
    reached = saved.pop(STEPS)
    if record["status"] == "started":
        if not (latest := RunFolder(run.folder).latest_checkpoint()):
            return None
        # A run ends with a validation, so it can end at a checkpoint only if it has done so before.
        was_end = latest.name in (str(reached), *record.get("earlier", ()))
        reached = int(latest.name) + (not was_end)
    changes = [
        f"{key} was {saved[key]!r} and is now {value!r}"
        for key, value in _settings(run).items()
        if saved.get(key, value) != value
    ]
    require(
        not changes,
        f"{run.folder} belongs to a study with other settings: {'; '.join(changes[:4])}. "
        "Restore them, name another folder, or delete that run.",
    )
    require(
        reached <= run.config.train.steps,
        f"{run.folder} has trained too long for train.steps={run.config.train.steps}. "
        f"Set it to {reached} or more, or name another folder.",
    )
    options = as_json(run.options.to_dict())
    measured_alike = not _shorter(record, run) and all(
        record["options"].get(key, v) == v for key, v in options.items()
    )
    ended = record["status"] == "diverged" or (record["status"] == "finished" and measured_alike)
    return record if ended else None


def _settings(run: Run) -> dict[str, Any]:
    flat = flatten(as_json(parse_config(run.config).to_dict()))
    return {k: v for k, v in flat.items() if not any(fnmatch.fnmatch(k, p) for p in INCIDENTAL)}


def _read(path: Path) -> Record | None:
    try:
        record = parse_json(path.read_text(encoding="utf-8"), path)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Delete it to measure that run again."
        ) from None
    return FORMAT.checked(record, path)


def _plain(row: Row) -> Row:
    """A measured row in JSON's types. A value that is None or not finite is stored as text."""
    usage = (
        "A study's measure() must give dicts with a `metric` name, one number as `value`, and "
        f"numbers or text as coordinates other than `condition` and `seed`, not {row!r}."
    )
    require(isinstance(row, Mapping) and all(np.size(cell) == 1 for cell in row.values()), usage)
    row = {**row, "value": math.nan} if row.get("value", 0) is None else row
    plain = {key: np.asarray(cell).item() for key, cell in row.items() if cell is not None}
    require(
        isinstance(plain.get("metric"), str)
        and isinstance(plain.get("value"), Real)
        and all(isinstance(k, str) and isinstance(v, str | Real) for k, v in plain.items())
        and not {"condition", "seed"} & set(plain),
        usage,
    )
    value = float(plain["value"])
    return plain | {"value": value if math.isfinite(value) else str(value)}
