"""Matplotlib figures of results. They use no global state and need no display."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, PercentFormatter

from loopjax.report.names import in_words
from loopjax.report.results import Results

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then four darker or paler
# ones for larger studies. Each condition also has a marker.
COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#444444", "#56B4E9", "#F0C808"),
    *("#6A1B9A", "#7A4A1E", "#9ACD32", "#AAAAAA"),
)
MARKERS = "osD^vPX*"
STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def styled() -> Any:
    return matplotlib.rc_context(STYLE)


def panels(count: int, columns: int, height: float = 3.0) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((min(10, 6 * columns), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def curves(axes: Axes, results: Results, x: str, percent: bool) -> dict[str, Line2D]:
    """A line for each condition: the mean of the seeds that learned, in a band over their range.

    Each run that did not learn is a dotted line of its own. Returns the legend's entries.
    """
    entries = {}
    order = list(dict.fromkeys(run.condition for run in results.runs))
    for condition in results.distinct("condition"):
        own, place = results.where(condition=condition), order.index(condition)
        colour, good = COLOURS[place % len(COLOURS)], own.learned()
        if xs := sorted(good.distinct(x)):
            ys = [good.where(**{x: value}).values() for value in xs]
            style: Any = {
                "color": colour,
                "marker": MARKERS[place % len(MARKERS)],
                "markersize": 7 if len(xs) == 1 else 3.5,
                "linestyle": "--" if place // len(COLOURS) % 2 else "-",
            }
            (entries[condition],) = axes.plot(xs, [np.mean(y) for y in ys], **style)
            low, high = [min(y) for y in ys], [max(y) for y in ys]
            axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0)
            if len(xs) == 1:  # a band would have no width
                axes.vlines(xs, low, high, color=colour)
        for seed in set(own.distinct("seed")) - set(good.distinct("seed")):
            points = sorted((row[x], row["value"]) for row in own.where(seed=seed).rows)
            (entries[f"{condition}, did not learn"],) = axes.plot(
                *zip(*points, strict=True), color=colour, linestyle=":", linewidth=1.2
            )
    axes.set_xlabel(in_words(x))
    axes.grid(alpha=0.2)
    if "flops" in x:
        axes.xaxis.set_major_formatter(EngFormatter())
    elif all(isinstance(value, int) for value in results.distinct(x)):
        axes.xaxis.set_major_locator(whole_numbers())
    if percent:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return entries


def whole_numbers() -> MaxNLocator:
    return MaxNLocator(integer=True, min_n_ticks=1)


def logarithmic(axes: Axes, which: Literal["x", "y"]) -> None:
    """Matplotlib's own labels are markup, which our style does not parse."""
    getattr(axes, f"set_{which}scale")("log", nonpositive="mask")
    axis = getattr(axes, f"{which}axis")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0)))


def legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Under the panels and on the left, which is the part that a phone shows first."""
    inches = 0.6 + 0.06 * max(map(len, entries), default=0)
    columns = max(1, int(figure.get_figwidth() / inches))
    figure.set_figheight(figure.get_figheight() + 0.17 * (len(entries) // columns))
    figure.legend(entries.values(), list(entries), loc="outside lower left", ncols=columns)


def mark(axes: Axes, x: float, label: str) -> None:
    axes.axvline(x, color="#888888", linestyle="--", linewidth=0.8)
    where = axes.get_xaxis_transform()
    axes.text(x, 0.5, f" {label}", transform=where, color="#666666", fontsize=8)


def heat_map(axes: Axes, results: Results, x: str, y: str) -> Any:
    """The mean, a fraction, in each cell of two whole-number coordinates."""
    xs, ys = sorted(results.distinct(x)), sorted(results.distinct(y))
    cells: dict[tuple[int, int], list[float]] = {}
    for row in results.rows:
        cells.setdefault((row[x], row[y]), []).append(row["value"])
    means = [[np.mean(cells.get((i, j), np.nan)) for i in xs] for j in ys]
    axes.set(xlabel=in_words(x), ylabel=in_words(y))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(whole_numbers())
    return axes.pcolormesh(xs, ys, means, vmin=0, vmax=1, shading="nearest", cmap="viridis")


def colour_bar(figure: Figure, image: Any, axes: Sequence[Axes], label: str) -> None:
    figure.colorbar(image, ax=axes, label=label, format=PercentFormatter(1), aspect=30)
