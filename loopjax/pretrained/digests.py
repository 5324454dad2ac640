"""Identifies a saved model by its content, wherever it lies."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from loopjax.config.sections import DEFAULTS
from loopjax.data.files import read_json
from loopjax.model.config import EXECUTION
from loopjax.pretrained.files import ModelFiles
from loopjax.pretrained.weights import Weights
from loopjax.runs.code import is_code
from loopjax.runs.folder import RunFolder, as_json


def settings_digest(source: str) -> str:
    """Of what describes the model, without its weights."""
    files = ModelFiles(source)
    if not (run := _run_in(files)):
        return _digest(read_json(files.config))
    # Defaults are left out, so that a key which a later release adds changes nothing.
    defaults = as_json(DEFAULTS | {"model.options": {}})
    return _digest(
        {
            key: "code" if is_code(value) else value
            for key, value in run.record()["config"]["model"].items()
            if key not in EXECUTION and value != defaults.get(f"model.{key}", ...)
        }
    )


def model_digest(source: str) -> str:
    """Of its settings and of the weights that `load` reads."""
    files = ModelFiles(source)
    if run := _run_in(files):
        paths = [run.checkpoint(None) / "progress" / "metadata"]  # It has every array's checksum.
    else:
        paths = sorted(set(Weights(files).paths.values()))
    weights = [_file_digest(path, path.stat().st_ctime_ns) for path in paths]
    return _digest([settings_digest(source), weights])


def _run_in(files: ModelFiles) -> RunFolder | None:
    folder = RunFolder(files.config.parent)
    return folder if folder.is_run() else None


@functools.lru_cache(256)
def _file_digest(path: Path, changed_at: int) -> str:
    """A study asks before each run, and a file of weights can have many gigabytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
