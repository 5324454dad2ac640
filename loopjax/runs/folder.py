"""A run's folder: its versioned `config.json`, and its checkpoints."""

import json
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from loopjax.config.run import RunConfig
from loopjax.data.files import parse_json, read_json
from loopjax.errors import UserError, require
from loopjax.runs import migrations
from loopjax.runs.best import Best, contests_of, ranking
from loopjax.runs.checkpoints import saved_steps
from loopjax.storage.formats import Format
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path, in_bucket, write_whole

FORMAT = "loopjax.run"
RECORD = Format(FORMAT, 3, "a loopjax run")
# What a run writes, or would read as its tokenizer's. It only ever adds to its other folders.
OWN_NAMES = (
    *("metrics.jsonl", "checkpoints", "tokenizer.json", "tokenizer_config.json"),
    *("generation_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    "arc_tasks.json",
)


def as_json(values: Any) -> Any:
    """A user's code is recorded by its name alone: a folder never makes us import anything."""

    def describe(value: Any) -> Any:
        if isinstance(value, ConfigDict):
            return value.to_dict()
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


def flat_settings(config: RunConfig) -> dict[str, Any]:
    """As a record holds them, by `SECTION.KEY`."""
    return flatten(as_json(config.to_dict()))


class RunFolder:
    """It reads the record once, so make another to see what others have written since."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path).resolve()  # Orbax rejects relative paths
        self.record_file = self.path / "config.json"
        self.checkpoints = self.path / "checkpoints"
        self._record: dict[str, Any] | None = None

    def is_run(self) -> bool:
        """A released model's folder has a config.json too."""
        return self.record_file.exists() and read_json(self.record_file).get("format") == FORMAT

    def roots(self) -> list[Path]:
        """Where to look for the relative paths in the record."""
        started_in = self.record()["directory"]
        moved_with_it = () if in_bucket(self.path) else self.path.parents
        return [Path(started_in), *moved_with_it] if started_in else list(moved_with_it)

    def latest_checkpoint(self) -> Path | None:
        steps = saved_steps(self.checkpoints)
        return self.checkpoints / str(steps[-1]) if steps else None

    def newest_step(self) -> int:
        """That of the newest checkpoint, or else 0."""
        return max(saved_steps(self.checkpoints), default=0)

    def checkpoint(self, step: int | str | None) -> Path:
        """The newest, that of a step, or the `best` by `train.keep_best`."""
        steps = saved_steps(self.checkpoints)
        require(steps, f"{self.path} has no checkpoint yet. Train it first.")
        kept = f"It has kept these steps: {', '.join(map(str, steps))}."
        step = self.best().step if step == "best" else step
        require(
            step is None or (isinstance(step, Integral) and step is not True and step in steps),
            f"{self.path} has no checkpoint of step {step!r}. {kept} "
            "Choose one of those. A run saves every train.checkpoint_every steps, and keeps all "
            "its checkpoints if train.keep_checkpoints=None.",
        )
        return self.checkpoints / str(step or steps[-1])

    def best(self) -> Best:
        """Among the kept checkpoints that were scored as the run now scores them, if any was."""
        steps = saved_steps(self.checkpoints)
        kept = f"It has kept these steps: {', '.join(map(str, steps)) or 'none'}."
        if not (contests := contests_of(self.record())):
            raise UserError(f"{self.path} has no best step, as train.keep_best was not set. {kept}")
        for contest in contests:
            if ranked := [step for step in ranking(self.path, contest) if step in steps]:
                return Best(ranked[0], contest.metric)
        metric = contests[0].metric
        raise UserError(f"No checkpoint of {self.path} has been scored on {metric} yet. {kept}")

    def record(self) -> Mapping[str, Any]:
        self._record = self._record or self._read_record()
        return self._record

    def _read_record(self) -> dict[str, Any]:
        try:
            record = parse_json(self.record_file.read_bytes().decode("utf-8-sig"), self.record_file)
        except FileNotFoundError:
            raise UserError(f"{self.path} is not a run folder: it has no config.json.") from None
        except ValueError as error:
            raise UserError(f"{self.record_file} is not valid JSON: {error}.") from None
        return migrations.run_record(RECORD.checked(record, self.path), self.path, self.newest_step)

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_whole(self.record_file, json.dumps(RECORD.marked() | dict(record), indent=2) + "\n")
        self._record = None

    def require_free(self) -> None:
        """Refuses a folder that is no run, if a run there would replace or read another's files."""
        is_run = self.record_file.exists() and bool(self.record())
        require_nothing_lost(self.path, OWN_NAMES, "a run", is_run)
