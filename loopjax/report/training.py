"""How a study's runs trained: the rates that its search chose, and its validation curves."""

import math

import numpy as np

from loopjax.report import figures
from loopjax.report.levelling import RULE, steps_to_level
from loopjax.report.page import Page
from loopjax.report.rates import best_rate
from loopjax.report.results import Results, Row, RunStatus

PANELS_ACROSS = 4


def report_training(results: Results, page: Page) -> None:
    """The last part of every study's page."""
    _rates(results.where(metric="search_loss"), page)
    by_condition: dict[str, list[RunStatus]] = {}
    for run in results.runs:
        if len(run.curve) > 1:
            by_condition.setdefault(run.condition, []).append(run)
    if not by_condition:
        return
    page.heading("Did training level off?")
    page.text(f"{RULE} The loss is that of the run's best depth.")
    header = ["Condition", "Steps", "Seeds that levelled off", "Steps to that level"]
    page.table(header, (_levelling(name, runs) for name, runs in by_condition.items()), "levelling")
    _curves(by_condition, page)


def _rates(search: Results, page: Page) -> None:
    if not search.rows:
        return

    def tried(row: Row) -> str:
        loss = "diverged" if math.isnan(row["value"]) else f"{row['value']:.3f}"
        return f"{row['rate']:.3g}: {loss}"

    rows = []
    for name in search.distinct("condition"):
        own = sorted(search.where(condition=name).rows, key=lambda row: row["rate"])
        best = best_rate({row["rate"]: row["value"] for row in own})
        rows.append([name, f"{best:.3g}", ", ".join(map(tried, own))])
        if len(own) > 1 and best in (own[0]["rate"], own[-1]["rate"]):
            page.finding(
                f"The best rate for {name}, {best:.3g}, is at an end of those that were "
                "tried, so a better one may lie beyond it."
            )
    page.heading("The search for each rate")
    page.text("These are validation losses at a seed that is not reported.")
    page.table(["Condition", "Best rate", "Each rate, with its loss"], rows, "rates")


def _levelling(name: str, runs: list[RunStatus]) -> list[str]:
    level = [steps_to_level(run.curve) for run in runs if not run.is_falling]
    reached = f"{np.mean(level):,.0f}" if level else ""
    return [name, f"{runs[0].curve[-1][0]:,}", f"{len(level)} of {len(runs)}", reached]


def _curves(by_condition: dict[str, list[RunStatus]], page: Page) -> None:
    with figures.styled():
        figure, all_axes = figures.panels(len(by_condition), PANELS_ACROSS, height=1.9)
        for axes, (name, runs) in zip(all_axes, by_condition.items(), strict=True):
            for run in runs:
                colour = figures.COLOURS[0 if run.is_falling else 1]
                axes.plot(*zip(*run.curve, strict=True), color=colour, linewidth=1)
            axes.set_title(name, fontsize=9)
            axes.locator_params(nbins=4)
        figure.supxlabel("Step")
        figure.supylabel("Validation loss, in nats")
        caption = "A line for each seed. Blue ones have levelled off, and orange ones have not."
        page.figure("validation_curves", figure, caption)
