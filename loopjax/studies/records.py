"""A study's folder: a run folder for each condition and seed, each with a `result.json`.

A run's folder is all there is to know of it, so folders from several machines can be put together.
"""

import json
import logging
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from loopjax.config.origins import Origin, as_config, origins_of
from loopjax.config.overrides import override
from loopjax.config.run import parse_config
from loopjax.config.sections import DEFAULTS
from loopjax.data.files import parse_json
from loopjax.errors import UserError, require
from loopjax.report.results import Row
from loopjax.runs import continuation, migrations
from loopjax.runs.code import is_code
from loopjax.runs.continuation import changed_settings, described, matches
from loopjax.runs.folder import RunFolder, as_json, flat_settings, flatten
from loopjax.runs.inputs import Inputs
from loopjax.runs.locations import PATH_KEYS
from loopjax.storage.formats import Format
from loopjax.storage.paths import write_whole
from loopjax.studies.definition import Design, Run
from loopjax.training.inputs import option_defaults

FORMAT = Format("loopjax.result", 2, "a loopjax result")
FILE = "result.json"
STEPS = "train.steps"

# These change how a run is carried out, and not what it finds.
INCIDENTAL = (*continuation.INCIDENTAL, "train.*_every", "train.keep_*", "train.profile_steps")

Result = dict[str, Any]

log = logging.getLogger("loopjax")


def locate(design: Design, workdir: Path, condition: str, seed: int) -> Run:
    name = re.sub(r"^\.|\.$", "%2E", quote(condition, safe="=+"))
    folder = workdir / "runs" / name / f"seed_{seed}"
    return Run(condition, seed, design.run_config(condition, seed), design.options, folder)


def _stored(workdir: Path) -> Iterable[Result]:
    files = sorted(workdir.glob(f"runs/*/seed_*/{FILE}"))
    return filter(None, (_read(file.parent) for file in files))


def stored_runs(workdir: Path) -> list[tuple[str, int]]:
    return list(dict.fromkeys((each["condition"], each["seed"]) for each in _stored(workdir)))


def finished_steps(workdir: Path) -> dict[str, int]:
    """By condition, the steps of a run that has ended."""
    ended = (record for record in _stored(workdir) if record["status"] != "started")
    return {record["condition"]: record["settings"][STEPS] for record in ended}


def keep_as_begun(design: Design, workdir: Path) -> None:
    """Gives `design` the settings that the folder's runs have pinned. New runs follow them too."""
    now = {name: design.run_config(name, 0) for name in design.conditions}
    values = {name: flatten(as_json(config)) for name, config in now.items()}
    begun: dict[str, dict[str, Any]] = {}
    for record in _stored(workdir):
        if (name := record["condition"]) in now:
            origins, saved = origins_of(now[name]), record["settings"]
            free = (key for key in record["pinned"] if origins.get(key) != Origin.USER)
            pinned = {key: saved[key] for key in free if key in saved}
            begun[name] = begun.get(name, {}) | {
                key: old
                for key, old in pinned.items()
                if values[name].get(key, ...) != old and not is_code(old)
            }

    def inherited(settings: Mapping[str, Any]) -> dict[str, Any]:
        """The pinned value of each key that these settings share with a run of their kind."""
        return {
            key: old
            for name, own in begun.items()
            for key, old in own.items()
            if all(settings.get(each) == values[name].get(each) for each in (key, *_kinds(key)))
        }

    design.pinned = {name: begun.get(name, inherited(values[name])) for name in now}
    if kept := {key: old for own in begun.values() for key, old in own.items()}:
        listed = ", ".join(f"{key}={value!r}" for key, value in kept.items())
        log.info("This folder keeps the settings that it was begun with: %s.", listed)
        shared = inherited(flatten(as_json(design.config)))
        design.config = as_config(
            override(design.config, shared), dict.fromkeys(shared, Origin.INHERITED)
        )


def _kinds(key: str) -> tuple[str, ...]:
    return ("task.kind", "objective.kind") if key.startswith("objective.") else ("task.kind",)


def write_record(run: Run, status: str, rows: Iterable[Row] = (), **details: Any) -> None:
    """`status` is `started`, `finished` or `diverged`. What a shorter run measured is kept."""
    old = _read(run.folder)
    earlier = old.get("earlier", {})
    if steps := _shorter(old, run):
        earlier[str(steps)] = {key: old.get(key) for key in ("options", "cost", "rows")}
    record = {
        **FORMAT.marked(),
        "condition": run.condition,
        "seed": run.seed,
        "status": status,
        **details,
        **inputs_of(run)._asdict(),
        "settings": _settings(run),
        "pinned": old.get("pinned", []),
        "beside_source": _beside_source(run),
        "options": as_json(run.options.to_dict()),
        "rows": [_plain(row) for row in rows],
        "earlier": earlier,
    }
    run.folder.mkdir(parents=True, exist_ok=True)
    write_whole(run.folder / FILE, json.dumps(record) + "\n")


def finished_earlier(run: Run) -> int | None:
    """The steps at which the run has finished, if it is now asked for more."""
    return _shorter(_read(run.folder), run)


def _shorter(record: Result, run: Run) -> int | None:
    steps = record["settings"][STEPS] if record.get("status") == "finished" else None
    return steps if steps and steps < run.config.train.steps else None


def inputs_of(run: Run) -> Inputs:
    """Those that trained it. The result has them too, as it may be all that is kept."""
    folder = RunFolder(run.folder)
    if folder.record_file.exists() and folder.latest_checkpoint():
        return Inputs.of(folder.record())
    result = _read(run.folder)
    return Inputs.of(result if result.get("status") == "finished" else {})


def has_moved(run: Run) -> bool:
    """Whether its inputs are now named otherwise, so that only their content can tell."""
    saved, now = _read(run.folder).get("settings", {}), _settings(run)
    return any(saved.get(key, now[key]) != now[key] for key in PATH_KEYS)


def require_same_start(run: Run) -> None:
    """Its settings cannot show whether a key at its default overruled the source's model."""
    if (record := _read(run.folder)) and inputs_of(run).inputs:
        keys = sorted({*record["beside_source"]} ^ {*_beside_source(run)})
        require(
            not keys,
            f"{run.folder} belongs to a study with other settings, so this study cannot reuse it. "
            f"The value of {' and '.join(keys)} came from init.source in one study, but was set "
            "by the config in the other. Name another folder for this study, or delete that run.",
        )


def ended_record(run: Run, measured: Mapping[str, str]) -> Result | None:
    """The run's record, unless work is left. Raises UserError if it had other settings.

    `measured` has digests of what would measure it now, as far as those are known.
    """
    if not (record := _read(run.folder)):
        return None
    saved = dict(record["settings"])
    reached = saved.pop(STEPS)
    if record["status"] == "started":
        if not (latest := RunFolder(run.folder).latest_checkpoint()):
            return None
        # A run ends with a validation, so it can end at a checkpoint only if it has done so before.
        was_end = latest.name in (str(reached), *record.get("earlier", ()))
        reached = int(latest.name) + (not was_end)
    config, inputs = parse_config(run.config), inputs_of(run)
    changes = changed_settings(saved, config, option_defaults(config), inputs.code)
    for key in changes.keys() & PATH_KEYS & inputs.inputs.keys():
        if all(changes[key]):  # Its content decides.
            del changes[key]
    require(
        not changes,
        f"{run.folder} belongs to a study with other settings: "
        f"{described(dict(list(changes.items())[:4]))}. To continue that study, set these keys "
        "back to their earlier values. To start a new study, name another folder.",
    )
    require(
        reached <= run.config.train.steps,
        f"{run.folder} has trained too long for train.steps={run.config.train.steps}. "
        f"Set it to {reached} or more, or name another folder.",
    )
    before = record["options"] | record.get("measured", {})
    now = as_json(run.options.to_dict()) | dict(measured)
    is_measured_alike = all(before.get(key, value) == value for key, value in now.items())
    is_done = record["status"] == "finished" and is_measured_alike and not _shorter(record, run)
    return record if is_done or record["status"] == "diverged" else None


def _settings(run: Run) -> dict[str, Any]:
    flat = flat_settings(parse_config(run.config))
    return {key: value for key, value in flat.items() if not matches(key, INCIDENTAL)}


def _beside_source(run: Run) -> list[str]:
    """The keys that are set to their defaults, and so take the place of the source's values."""
    config = parse_config(run.config)
    if not config.init.source:
        return []
    asked = config.chosen | (config.from_recipe & {"model.loops"})
    keys = ("model.loops", "model.context", "model.visibility", "model.cache_sharing")
    return [key for key in keys if key in asked and run.config[key] == DEFAULTS[key]]


def _read(folder: Path) -> Result:
    """Empty for a run that has not begun."""
    path = folder / FILE
    try:
        record = parse_json(path.read_text(encoding="utf-8"), path)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Delete it to measure that run again."
        ) from None
    return migrations.result_record(FORMAT.checked(record, path))


def _plain(row: Row) -> Row:
    """A measured row in JSON's types. A value that is None or not finite is stored as text."""
    usage = (
        f"A study's measure() gave the row {row!r}, which cannot be recorded. Each row must be a "
        "dict with a name as `metric` and one number as `value`. Any other entry must be one "
        "number or text, and must not be named `condition` or `seed`."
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
