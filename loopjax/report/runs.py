"""One page with the training curves of one run or several."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from loopjax.errors import require
from loopjax.report import figures
from loopjax.report.names import in_words
from loopjax.report.page import REPORT_FILES, Page
from loopjax.report.results import Results, Row, RunStatus
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import NORMS, read_metrics
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path, owning

MOST_RUNS, MOST_PANELS = 32, 24
# A curve of few points shows each, and one whose values span a wide range has a logarithmic axis.
FEW_POINTS, WIDE_RANGE = 30, 30
TITLE_LETTERS = 32
TITLE = "Training curves"
# Those that most runs log, in the order of their panels.
FIRST = ("loss", "valid/loss", "learning_rate", "gradient_norm", "parameter_norm", "skipped_steps")
TITLES = {
    "state_norm": "The state's size after each loop",
    "state_update": "The size of each loop's change to the state",
    "gradient_norm": "The gradient's norm, by group of parameters",
    "update_norm": "The update's norm, by group of parameters",
}

# By metric, its steps and its values.
Curves = dict[str, tuple[list[int], list[float]]]
Name = str | os.PathLike

# A run's summary gives the first of these that it has.
HEADLINES = {
    "valid/reward": "validation reward",
    "valid/preference_accuracy": "validation preference accuracy",
    "valid/loss": "validation loss",
    "loss": "training loss",
}


def report_runs(runs: Name | Sequence[Name], workdir: Name = "report") -> Results:
    """Writes `report.html` and `results.csv`, with each logged metric against the step.

    A run may still be training. Called again, it replaces its earlier report.

    Args:
        runs: One run folder, or up to 32.
        workdir: The folder to write.

    Returns:
        A row for each logged value, whose `condition` is the run's name.
    """
    given = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    require(0 < len(given) <= MOST_RUNS, f"Name 1 to {MOST_RUNS} runs, not {len(given)}.")
    folders = _named([RunFolder(each) for each in given])
    curves = {name: _curves(folder) for name, folder in folders.items()}
    statuses = [_status(name, folder) for name, folder in folders.items()]
    results = Results([row for run in statuses for row in _rows(run, curves)], statuses, None)

    out = as_path(workdir)
    require(
        not (own := RunFolder(out)).is_run() or own.path in {x.path for x in folders.values()},
        f"The report's folder, {out}, is another run. Name another folder for the report. To draw "
        "that run too, give the runs as a list.",
    )
    with owning(out):
        require_nothing_lost(out, REPORT_FILES, "a report of runs", _is_ours(out))
        results.write_csv(out / "results.csv")
        page = Page(TITLE, results, out)
        for name, folder in folders.items():
            page.finding(_summary(name, folder, curves[name]))
        _side_by_side(curves, page)
        for name in folders:
            _norms(name, curves[name], page)
        return page.publish()


def _is_ours(folder: Path) -> bool:
    page = folder / "report.html"
    return page.is_file() and f"<title>{TITLE}</title>".encode() in page.read_bytes()


def _named(folders: list[RunFolder]) -> dict[str, RunFolder]:
    """By the fewest last parts of their paths that tell them apart."""
    paths = [str(folder.path).split("/") for folder in folders]
    for count in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-count:]) for path in paths]
        if len(set(names)) == len(names):
            break
    require(len(set(names)) == len(names), "A run is named twice. Name each once.")
    return dict(zip(names, folders, strict=True))


def _curves(folder: RunFolder) -> Curves:
    folder.record()  # It refuses a folder that is no run.
    curves: Curves = {}
    for row in read_metrics(folder.path):
        for metric, value in row.items():
            if metric != "step" and isinstance(value, int | float) and math.isfinite(value):
                steps, values = curves.setdefault(metric, ([], []))
                steps.append(row["step"])
                values.append(float(value))
    require(curves, f"{folder.path} has logged nothing yet. Wait for its first row of metrics.")
    return curves


def _last_step(curves: Curves) -> int:
    return max(steps[-1] for steps, _ in curves.values())


def _status(name: str, folder: RunFolder) -> RunStatus:
    config = folder.record()["config"]
    has_finished = folder.newest_step() >= config["train"]["steps"]
    return RunStatus(name, config["seed"], "finished" if has_finished else "not finished")


def _rows(run: RunStatus, curves: Mapping[str, Curves]) -> Iterator[Row]:
    for metric, (steps, values) in curves[run.condition].items():
        about = {"condition": run.condition, "seed": run.seed, "metric": metric}
        yield from (about | {"value": x, "step": n} for n, x in zip(steps, values, strict=True))


def _summary(name: str, folder: RunFolder, curves: Curves) -> str:
    record = folder.record()
    text = f"{name} is at step {_last_step(curves):,} of {record['config']['train']['steps']:,}"
    for metric, words in HEADLINES.items():
        if metric in curves:
            steps, values = curves[metric]
            text += f", and had a {words} of {values[-1]:.4g} at step {steps[-1]:,}"
            break
    if "loss" in curves and (finite := curves["loss"][0][-1]) < _last_step(curves):
        text += f". It seems to have diverged: no loss after step {finite:,} is finite"
    if branch := record["branch"]:
        text += f". It branched from {branch['run'].rpartition('/')[2]} at step {branch['step']:,}"
    if skipped := curves.get("skipped_steps"):
        text += f". It has skipped {skipped[1][-1]:,.0f} of its steps"
    return f"{text}."


def _side_by_side(curves: Mapping[str, Curves], page: Page) -> None:
    """A panel for each metric. Those by depth, layer or part are in results.csv."""
    logged = dict.fromkeys(metric for own in curves.values() for metric in own)
    plain = [x for x in logged if not (_is_norm(x) or x.rpartition("_")[2].isdecimal())]
    metrics = [x for x in dict.fromkeys([*FIRST, *plain]) if x in logged][:MOST_PANELS]
    with figures.styled():
        figure, all_axes = figures.panels(len(metrics), columns=3, height=2.4)
        entries = {}
        for axes, metric in zip(all_axes, metrics, strict=True):
            for index, (name, own) in enumerate(curves.items()):
                colour = figures.COLOURS[index % len(figures.COLOURS)]
                style = ("-", "--", ":")[index // len(figures.COLOURS)]
                if metric in own:
                    entries[name] = _line(axes, own[metric], color=colour, linestyle=style)
            title = "Training loss" if metric == "loss" else in_words(metric)
            _finish(axes, title, max(map(_last_step, curves.values())))
        figures.legend(figure, entries)
        page.figure("curves", figure, "results.csv also has the metrics by depth and by layer.")


def _is_norm(metric: str) -> bool:
    return "/" in metric and metric.partition("/")[0] in NORMS


def _norms(name: str, curves: Curves, page: Page) -> None:
    parts = {
        kind: {x.partition("/")[2]: own for x, own in curves.items() if x.startswith(f"{kind}/")}
        for kind in NORMS
    }
    if not (parts := {kind: own for kind, own in parts.items() if own}):
        return
    page.heading(f"Inside {name}")
    with figures.styled():
        figure, all_axes = figures.panels(len(parts), columns=2, height=2.8)
        entries = {}
        for axes, (kind, own) in zip(all_axes, parts.items(), strict=True):
            by_loop = kind.startswith("state")
            shades = matplotlib.colormaps["viridis" if by_loop else "tab20"]
            places = np.linspace(0, 0.9, len(own)) if by_loop else np.arange(len(own)) % 20
            for index, (part, colour) in enumerate(zip(own, shades(places), strict=True)):
                line = _line(axes, own[part], color=colour)
                if not by_loop or index in (0, len(own) - 1):
                    entries[part.replace("_", " ") if by_loop else part] = line
            _finish(axes, TITLES[kind], _last_step(curves))
        figures.legend(figure, entries)
        caption = "Sizes are root mean squares. Loops go from dark to light."
        page.figure(f"norms_{name}", figure, caption)


def _line(axes: Axes, curve: tuple[list[int], list[float]], **style: Any) -> Any:
    return axes.plot(*curve, linewidth=1, marker="." * (len(curve[0]) < FEW_POINTS), **style)[0]


def _finish(axes: Axes, title: str, last_step: int) -> None:
    """Each panel goes on to the last step, so a curve that is no longer finite ends early."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    positive = values[values > 0]
    if values.min() >= 0 and len(positive) and positive.max() > WIDE_RANGE * positive.min():
        figures.logarithmic(axes, "y")
    axes.set(title=textwrap.fill(title, TITLE_LETTERS), xlabel="Step", xlim=(0, 1.03 * last_step))
    axes.xaxis.set_major_locator(figures.whole_numbers())
    axes.locator_params(axis="x", nbins=4)
    axes.grid(alpha=0.2)
