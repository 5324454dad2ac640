"""A run's folder: its versioned `config.json`, and whether a config may continue it."""

import fnmatch
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopjax.errors import UserError, require, require_version
from loopjax.folders import as_path, require_nothing_lost, write_whole
from loopjax.model.config import EXECUTION
from loopjax.training.checkpoints import saved_steps
from loopjax.training.config import RunConfig

FORMAT, VERSION = "loopjax.run", 1

# The rest define the run. Data is compared by content, so its paths and formats may change.
MAY_CHANGE = (
    "mesh.*",
    "data.*",
    "eval.*",
    "train.*",
    *(f"model.{key}" for key in EXECUTION),
    "optimizer.*",
)
MAY_NOT_CHANGE = (
    "train.batch_size",
    "train.length",
    "optimizer.kind",
    "optimizer.frozen",
    "optimizer.only",
    "data.mask_documents",
)
# What a saved run that lacks one of these keys was trained with.
WHEN_ABSENT = {"reuse.share": 0.0}

log = logging.getLogger("loopjax")


def as_json(values: Any) -> Any:
    """A user's code is recorded by its name alone: a folder never makes us import anything."""

    def describe(value: Any) -> Any:
        if callable(value):
            return {"python": getattr(value, "__qualname__", type(value).__qualname__)}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        require(hasattr(value, "tolist"), f"The config value {value!r} cannot be saved as JSON.")
        return value.tolist()

    return json.loads(json.dumps(values, default=describe))


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, section in config.items():
        is_section = isinstance(section, Mapping)
        flat |= {f"{name}.{k}": v for k, v in section.items()} if is_section else {name: section}
    return flat


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path).resolve()  # Orbax rejects relative paths
        self.record_file = self.path / "config.json"
        self.checkpoints = self.path / "checkpoints"

    def latest_checkpoint(self) -> Path | None:
        steps = saved_steps(self.checkpoints)
        return self.checkpoints / str(steps[-1]) if steps else None

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record_file.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{self.path} is not a run folder: it has no config.json.") from None
        except ValueError as error:
            raise UserError(f"{self.record_file} is not valid JSON: {error}.") from None
        require(
            isinstance(record, dict) and record.get("format") == FORMAT,
            f"{self.path} holds something other than a loopjax run. Name another folder.",
        )
        require_version(self.path, "run", record.get("version"), VERSION)
        return record

    def changes(self, config: RunConfig) -> list[str]:
        """How `config` differs from the saved run. Raises UserError if it is another run."""
        has_checkpoint = self.latest_checkpoint() is not None
        if not (has_checkpoint or self.record_file.exists()):
            require_nothing_lost(self.path, ("metrics.jsonl", "tokenizer.json"), "a run")
            return []
        saved = WHEN_ABSENT | flatten(self.record()["config"])
        new = flatten(as_json(config.to_dict()))
        if not has_checkpoint:
            return []
        if new.get("model.vocab_size") == 0:  # to come from the tokenizer, which is compared later
            del new["model.vocab_size"]
        described = {
            key: f"{key} was {saved[key]!r} and is now {new[key]!r}"
            for key in new
            if key in saved and saved[key] != new[key]
        }
        refused = [
            text
            for key, text in described.items()
            if key in MAY_NOT_CHANGE or not any(fnmatch.fnmatch(key, p) for p in MAY_CHANGE)
        ]
        require(
            not refused,
            f"{self.path} holds a different run: {'; '.join(refused)}. "
            "Restore the old settings to resume it, or name another folder.",
        )
        return list(described.values())

    def adopt(self, config: RunConfig, data_fingerprint: str) -> None:
        """Makes `config` the folder's own, unless the folder holds another run."""
        changes = self.changes(config)
        cause = "; ".join(c for c in changes if c.startswith("data.")) or "data.train has changed"
        require(
            not self.latest_checkpoint() or self.record()["data_fingerprint"] == data_fingerprint,
            f"{self.path} was trained on different data or with another tokenizer ({cause}). "
            "Restore the old data to resume it, or name another folder.",
        )
        for change in changes:
            log.info("Resuming with a change: %s.", change)
        record = {
            "format": FORMAT,
            "version": VERSION,
            "data_fingerprint": data_fingerprint,
            "config": as_json(config.to_dict()),
        }
        write_whole(self.record_file, json.dumps(record, indent=2) + "\n")
