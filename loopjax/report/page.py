"""`report.html`: one file, with its figures inside, that fetches nothing."""

import base64
import collections
import dataclasses
import io
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from loopjax.report import figures, markup
from loopjax.report.claims import Claim
from loopjax.report.names import in_words
from loopjax.report.results import COST_COLUMNS, SEARCH, Results
from loopjax.storage.outputs import PNG_SOFTWARE, require_own_figure
from loopjax.storage.paths import write_whole

STUDY_NOTE = (
    "Runs: {}. Lines and numbers are means over seeds; bands and brackets give the range. "
    "A run that did not learn is shown apart, dotted, and is in no mean."
)

CLAIMS_NOTE = (
    "A difference is taken at each seed, and given as the 90% interval of its mean. A claim held "
    "if that interval lies on its side, did not hold if it lies on the other, and is otherwise "
    "inconclusive, as it always is with one seed. It is untested if the measurement cannot "
    "decide it, however many seeds there are, or if a run had not finished learning."
)

CUTS = {
    "cut_prompts": "some prompts or their shots did not fit the context, and were cut",
    "cut_answers": "some written answers ran out of room",
}

REPORT_FILES = ("results.csv", "report.html", "figures")
DPI = 130

log = logging.getLogger("loopjax")


def has_study_report(folder: Path) -> bool:
    path, sign = folder / "report.html", STUDY_NOTE.partition("{}")[2]
    return path.is_file() and sign.encode() in path.read_bytes()


class Page:
    """Everything given to a page is shown as text, never as markup.

    Args:
        title: Its heading.
        results: What it reports.
        folder: Where it writes `report.html` and `figures/`.
    """

    def __init__(self, title: str, results: Results, folder: Path) -> None:
        self._title, self._results, self._folder = title, results, folder
        self._parts: list[str] = []
        self._names: set[str] = set()
        self.statements = [
            f"{run.condition}, seed {run.seed}: {run.status}{run.cause and f' ({run.cause})'}."
            for run in results.runs
            if run.status in ("did not learn", "diverged")
        ]
        if falling := collections.Counter(run.condition for run in results.runs if run.is_falling):
            named = ", ".join(f"{name} ({count})" for name, count in falling.items())
            self.finding(
                f"The validation loss of these runs had not levelled off, so they support no "
                f"verdict: {named}. Raise train.steps to train them further."
            )
        if extended := [run.extended_from for run in results.runs if run.extended_from]:
            reported = [run for run in results.runs if run.status != SEARCH]
            self.finding(
                f"{len(extended)} of {len(reported)} runs were extended from "
                f"{' and '.join(map(str, sorted(set().union(*extended))))} steps, so their "
                "learning rate did not follow the schedule of a run planned at this length."
            )
        for column, what in CUTS.items():
            if tasks := {row.get("task") for row in results.rows if row.get(column)} - {None}:
                named = ", ".join(sorted(map(str, tasks)))
                self.finding(f"In {named}, {what}. See {column} in results.csv.")

    def finding(self, text: str) -> None:
        """A statement for the top of the page and for the terminal."""
        self.statements.append(text)

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def table(self, header: Sequence[Any], rows: Iterable[Sequence[Any]], name: str = "") -> None:
        """A table with a `name` can be placed in the manual."""
        self._parts.append(markup.table(header, rows))

    def conditions(self, meanings: Mapping[str, str], names: Iterable[str] | None = None) -> None:
        """A table, named `conditions`, of what `names` mean. By default they are those that ran."""
        shown = self._results.distinct("condition") if names is None else names
        if rows := [(name, meanings[name]) for name in shown if name in meanings]:
            self.table(["Condition", "What it is"], rows, "conditions")

    def claims(self, claims: Iterable[Claim]) -> None:
        """The table of a paper's claims, named `claims`."""
        rows = ([x.claim, x.published, x.ours, x.floor, x.seeds or "", x.verdict] for x in claims)
        self.table([*map(in_words, Claim._fields)], rows, "claims")
        self.text(CLAIMS_NOTE)

    def shaded(self, lines: Mapping[str, Sequence[tuple[str, float]]]) -> None:
        """Titled lines of short texts. Each has a level: 0 is white, 1 blue and -1 orange."""
        self._parts.append(markup.shaded(lines))

    def summary_table(
        self, columns: Mapping[str, Results], style: str = ".4g", name: str = ""
    ) -> None:
        """A row for each condition, and a titled column for each selection of rows."""
        rows = (
            [each, *(part.where(condition=each).summary(style) for part in columns.values())]
            for each in self._results.distinct("condition")
        )
        self.table(["Condition", *columns], rows, name)

    def figure(self, name: str, figure: Figure, caption: str = "") -> None:
        """Shows a Matplotlib figure, and saves it as `figures/NAME.png`."""
        name = re.sub(r"[^\w-]+", "_", name)[:100]
        while name.casefold() in self._names:
            name += "_"
        self._names.add(name.casefold())
        path, image = self._folder / "figures" / f"{name}.png", io.BytesIO()
        require_own_figure(path)
        figure.savefig(image, format="png", dpi=DPI, metadata={"Software": PNG_SOFTWARE})
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image.getvalue())
        data = base64.b64encode(image.getvalue()).decode()
        self._parts.append(
            f'<figure><div class="picture"><img alt="{escape(name)}" '
            f'src="data:image/png;base64,{data}"></div>'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    def curves(
        self,
        name: str,
        panels: Mapping[str, Results],
        x: str,
        *,
        caption: str = "",
        percent: bool = False,
        marks: Mapping[str, float] | None = None,
    ) -> None:
        """A titled panel for each selection of rows, with a line for each condition against `x`."""
        if not any(part.rows for part in panels.values()):
            return
        with figures.styled():
            across = 2 if len(panels) == 4 else 3
            figure, all_axes = figures.panels(len(panels), columns=across, height=3.4)
            entries: dict[str, Any] = {}
            for axes, (title, part) in zip(all_axes, panels.items(), strict=True):
                entries |= figures.curves(axes, part, x, percent)
                axes.set_title(title)
                for label, at in (marks or {}).items():
                    figures.mark(axes, at, label)
            conditions = {run.condition for part in panels.values() for run in part.runs}
            if len(entries) > 1 or len(conditions) > 1:
                figures.legend(figure, entries)
            self.figure(name, figure, caption)

    def write(self) -> Path:
        html = markup.packaged(
            "page.html",
            title=escape(self._title),
            style=markup.packaged("style.css"),
            article=self._article(),
        )
        write_whole(self._folder / "report.html", html)
        return self._folder / "report.html"

    def publish(self) -> Results:
        """Writes the page, logs its findings, and returns `reported()`."""
        log.info("%s", "\n".join([*self.statements, f"Report: {self.write()}"]))
        return self.reported()

    def reported(self) -> Results:
        """The page's results, which a notebook now shows as this page."""
        return dataclasses.replace(self._results, article=self._article())

    def _article(self) -> str:
        runs = self._results.runs
        counts = collections.Counter(run.status for run in runs)
        statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
        known = [key for key in COST_COLUMNS if any(getattr(run.cost, key) for run in runs)]
        header = ("condition", "seed", "status", "devices", *known)
        cells = (
            [run.condition, run.seed, run.status, run.hardware]
            + [_count(getattr(run.cost, key)) for key in known]
            for run in runs
        )
        return markup.packaged(
            "article.html",
            title=escape(self._title),
            note="" if self._results.config is None else STUDY_NOTE.format(statuses),
            findings="".join(f"<li>{escape(text)}</li>" for text in self.statements),
            body="\n".join(self._parts),
            runs=markup.folded("Each run", markup.table([*map(in_words, header)], cells)),
        )


def _count(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else EngFormatter(places=2)(value)
