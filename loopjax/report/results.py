"""A study's measurements, one to a row, and what became of each of its runs."""

import csv
import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopjax.report import levelling, markup
from loopjax.storage.paths import write_whole

Row = Mapping[str, Any]

COLUMNS = ("condition", "seed", "metric", "value")
COST_COLUMNS = ("parameters", "flops_per_token", "training_flops")
ROWS_SHOWN = 20
# The status of the runs that chose a condition's learning rate.
SEARCH = "rate search"
# Those of runs that have no rows.
UNFINISHED, RETIRED = "not finished", "no longer in the study"


class Cost(NamedTuple):
    """None is unknown. `flops_per_token` is at the trained depth, `loops`."""

    parameters: int | None = None
    flops_per_token: float | None = None
    training_flops: float | None = None
    loops: int = 0
    flops_per_loop: float = 0.0

    def cells(self, row: Row) -> dict[str, Any]:
        """At the row's mean exit `depth`, or else at its `loop`, or else at the trained depth."""
        cells = {key: getattr(self, key) for key in COST_COLUMNS if getattr(self, key) is not None}
        depth = row.get("depth", row.get("loop"))
        if self.flops_per_token is not None and isinstance(depth, int | float):
            cells["flops_per_token"] += (depth - self.loops) * self.flops_per_loop
        return cells


class RunStatus(NamedTuple):
    condition: str
    seed: int
    # finished, did not learn, diverged, not finished, or no longer in the study
    status: str
    hardware: str = ""
    cause: str = ""
    cost: Cost = Cost()
    # The steps at which it had finished before.
    extended_from: tuple[int, ...] = ()
    # The step and the loss of each validation.
    curve: levelling.Curve = ()

    @property
    def is_falling(self) -> bool:
        """Whether its validation loss had not levelled off when it ended."""
        return levelling.is_falling(self.curve)


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """What a study or a diagnosis measured.

    Args:
        rows: Dicts of `condition`, `seed`, `metric`, `value` and any coordinates.
        runs: What became of each run, and what it cost.
        config: The study's, before any condition.
        article: The report of these rows, as HTML, for a notebook to show.
    """

    rows: Sequence[Row]
    runs: Sequence[RunStatus]
    config: Any
    article: str = dataclasses.field(default="", compare=False)

    def where(self, **cells: Any) -> "Results":
        """The rows that have all these cells, as in `where(metric="loss", loop=4)`."""
        return self._keeping([r for r in self.rows if all(r.get(k) == cells[k] for k in cells)])

    def learned(self) -> "Results":
        """Without the runs that diverged or did not learn."""
        good = {(x.condition, x.seed) for x in self.runs if x.status in ("finished", SEARCH)}
        return self._keeping([r for r in self.rows if (r["condition"], r["seed"]) in good])

    def with_costs(self) -> "Results":
        """With the cells `parameters`, `flops_per_token` and `training_flops`, where known."""
        costs = {(run.condition, run.seed): run.cost for run in self.runs}
        cells = (costs.get((row["condition"], row["seed"]), Cost()).cells(row) for row in self.rows)
        own = set(self.coordinates())  # a study's own column of such a name keeps its meaning
        added = ({key: cell for key, cell in each.items() if key not in own} for each in cells)
        return self._keeping([{**row, **more} for row, more in zip(self.rows, added, strict=True)])

    def distinct(self, column: str) -> list[Any]:
        """A column's values, in the order of their first rows."""
        return list(dict.fromkeys(row[column] for row in self.rows if column in row))

    def values(self) -> list[float]:
        return [row["value"] for row in self.rows]

    def mean(self) -> float | None:
        """Over the runs that learned; None if there are none."""
        values = self.learned().values()
        return float(np.mean(values)) if values else None

    def summary(self, style: str = ".3f") -> str:
        """The mean and range over the runs that learned, and apart from them any that did not."""
        good, parts = self.learned(), []
        if values := [value for value in good.values() if not math.isnan(value)]:
            low, high = (format(value, style) for value in (min(values), max(values)))
            mean = format(np.mean(values), style)
            parts.append(mean if low == high else f"{mean} ({low} to {high})")
        if missing := len(good.rows) - len(values):
            parts.append(f"none in {missing} of {len(good.rows)}")
        kept = set(map(id, good.rows))
        if failed := [row["value"] for row in self.rows if id(row) not in kept]:
            shown = ("none" if math.isnan(value) else format(value, style) for value in failed)
            parts.append(f"did not learn: {', '.join(shown)}")
        return "; ".join(parts) or "n/a"

    def coordinates(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row if key not in COLUMNS))

    def write_csv(self, path: Path) -> None:
        whole, text = self.with_costs(), io.StringIO()
        columns = list(dict.fromkeys([*COLUMNS, *self.coordinates(), *whole.coordinates()]))
        writer = csv.writer(text)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(key, "")) for key in columns] for row in whole.rows)
        write_whole(path, text.getvalue())

    def _keeping(self, rows: Sequence[Row]) -> "Results":
        return dataclasses.replace(self, rows=rows, article="")

    def __repr__(self) -> str:
        return f"Results({len(self.rows)} rows of {len(self.runs)} runs)"

    def _repr_html_(self) -> str:
        return markup.for_notebook(self.article or self._first_rows())

    def _first_rows(self) -> str:
        first = self._keeping(self.rows[:ROWS_SHOWN])
        columns = [*COLUMNS, *first.coordinates()]
        cells = ([_rounded(row.get(key, "")) for key in columns] for row in first.rows)
        note = f'<p class="note">{len(first.rows)} of {len(self.rows):,} rows.</p>'
        return f'<article class="loopjax">{markup.table(columns, cells)}{note}</article>'


def _rounded(cell: Any) -> Any:
    return f"{cell:.6g}" if isinstance(cell, float) else cell


def _inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from reading text as a formula."""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
