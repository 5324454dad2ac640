"""Keeps a run that began before `data.format` existed on the tokens that it began with.

A folder then gave all its files, CSV was plain text, every .bin file was uint16, and an option
that did nothing was allowed. `data.format="legacy"` still reads so.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopjax.data.files import read_json
from loopjax.data.formats import LEGACY
from loopjax.data.options import require_used
from loopjax.data.sources import Source, find_sources, split_names
from loopjax.data.store import open_bin
from loopjax.errors import UserError

if TYPE_CHECKING:
    from loopjax.data.config import DataConfig

_RECORD_FILE = "config.json"


def with_rules_of_run(config: "DataConfig", run: Path) -> "DataConfig":
    """`config`, under the legacy rules if the run or its study read its sources otherwise."""
    if config.format:
        return config
    unchanged = {
        key
        for saved in filter(None, map(legacy_settings, _records(run)))
        for key in ("train", "valid")
        if split_names(saved.get(key) or "") == split_names(getattr(config, key))
    }
    if not unchanged or _read_alike(config, unchanged):
        return config
    return dataclasses.replace(config, format=LEGACY)


def legacy_settings(record: Path) -> dict[str, Any] | None:
    """The `data` section of a run's record, if that run is under the legacy rules."""
    try:
        saved = read_json(record)["config"]["data"]
        return saved if saved.get("format", LEGACY) == LEGACY else None
    except (UserError, KeyError, TypeError, AttributeError):
        return None  # Whoever opens that run reports it.


def _records(run: Path) -> Iterator[Path]:
    checkpoints = run / "checkpoints"
    if checkpoints.is_dir() and any(step.name.isdecimal() for step in checkpoints.iterdir()):
        yield run / _RECORD_FILE
    elif (run / "result.json").exists():
        # A study's runs are compared, so one that has yet to begin reads as the others did.
        others = run.parent.parent.glob(f"*/seed_*/{_RECORD_FILE}")
        yield from (record for record in others if record.parent != run)


def _read_alike(config: "DataConfig", keys: set[str]) -> bool:
    def find(key: str, format: str) -> list[Source]:
        names, validation = getattr(config, key), key == "valid"
        return find_sources(names, validation=validation, format=format, caller="train", quiet=True)

    try:
        before = {key: find(key, LEGACY) for key in keys}
    except UserError:
        return True  # The legacy rules have nothing to offer, so today's name the fault.
    try:
        today = {key: find(key, "") for key in keys}
        if "train" in keys:
            valid = today["valid"] if "valid" in keys else []
            kinds = [source.kind for source in (*today["train"], *valid)]
            require_used(kinds, config.field, config.separator, "", "train")
        bins = [source.path for key in keys for source in today[key] if source.kind == "bin"]
        return today == before and all(
            len(open_bin(path)) == len(open_bin(path, legacy=True)) for path in bins
        )
    except UserError:
        return False
