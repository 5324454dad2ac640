"""`metrics.jsonl` and TensorBoard events, which stay in step with the checkpoints."""

import contextlib
import importlib.util
import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loopjax.data.files import parse_json
from loopjax.errors import UserError, require
from loopjax.runs.logs import open_log
from loopjax.storage.paths import as_path, write_whole

FILE, SUPERSEDED_FILE = "metrics.jsonl", "metrics.superseded.jsonl"
LOWER_IS_BETTER = ("loss", "bits_per_byte", "perplexity")
# Each is logged by loop or by group of parameters, as `NAME/PART`.
NORMS = ("state_norm", "state_update", "gradient_norm", "update_norm")

log = logging.getLogger("loopjax")


def read_metrics(run: str | os.PathLike) -> list[dict[str, Any]]:
    """Reads a run's `metrics.jsonl`.

    Args:
        run: The run's folder.

    Returns:
        A row for each logged step, without a last one that a crash cut short.
    """
    path = as_path(run) / FILE
    require(path.is_file(), f"{run} has no {FILE}.")
    lines = path.read_bytes().splitlines(keepends=True)
    if lines and not lines[-1].endswith((b"}", b"\n", b"\r")):
        lines.pop()
    numbered = enumerate(map(bytes.strip, lines), 1)
    return [_row(line, path, number) for number, line in numbered if line]


def _row(line: bytes, path: Path, number: int) -> dict[str, Any]:
    row = None
    with contextlib.suppress(ValueError):
        row = parse_json(line.decode("utf-8-sig"), path, number)
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        raise UserError(
            f"{path}, line {number} is not a row of metrics: {line[:60]!r}. Delete that line."
        )
    return row


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


class MetricSums:
    """Sums and weights of each metric since the last logged row."""

    def __init__(self, totals: dict[str, list[float]] | None = None) -> None:
        self.totals = totals or {}

    def add(self, terms: Mapping[str, tuple[Any, Any]]) -> None:
        for name, (total, weight) in terms.items():
            before = self.totals.get(name, [0.0, 0.0])
            self.totals[name] = [before[0] + float(total), before[1] + float(weight)]

    def take_means(self) -> dict[str, float]:
        totals, self.totals = self.totals, {}
        return {name: total / weight for name, (total, weight) in totals.items() if weight}


class MetricsWriter:
    """A context manager. It sets aside rows after `step`, left by a run that outlived its save."""

    def __init__(self, folder: Path, step: int) -> None:
        self.path = folder / FILE
        rows = read_metrics(folder) if self.path.exists() else []
        if later := [row for row in rows if row["step"] > step]:
            aside = folder / SUPERSEDED_FILE
            write_whole(
                aside, (aside.read_text("utf-8") if aside.exists() else "") + as_lines(later)
            )
            log.info("Moved %d row(s) of metrics after step %d to %s.", len(later), step, aside)
        write_whole(self.path, as_lines(row for row in rows if row["step"] <= step))
        self.last_step = step
        self._rows = open_log(self.path)
        self._events = None
        if importlib.util.find_spec("tensorboardX"):
            from loopjax.runs.events import EventLog  # Slow to import.

            self._events = EventLog(folder / "tensorboard", step + 1)
        else:
            log.warning("tensorboardX is not installed, so metrics go to %s alone.", FILE)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.last_step = step
        self._rows.append(json.dumps({"step": step, **values}).encode() + b"\n")
        if self._events:
            self._events.write(step, values)

    def flush(self) -> None:
        """Makes every row so far durable, as it must be before a checkpoint of its step is."""
        self._rows.flush()
        if self._events:
            self._events.flush()

    def __enter__(self) -> "MetricsWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()
