"""The report of a study that brings none of its own."""

import dataclasses
import math

import numpy as np

from loopjax.report.names import DIRECTIONS, in_words
from loopjax.report.page import Page
from loopjax.report.results import SEARCH, Results


def report_metrics(results: Results, page: Page) -> None:
    """The best condition, quality against FLOPs, and a column or a figure for each metric."""
    parts = {name: results.where(metric=name) for name in results.distinct("metric")}
    titles = {name: in_words(name) for name in parts}
    titles |= {"loss": "Training loss"} if {"loss", "valid/loss"} <= parts.keys() else {}
    if len(set(titles.values())) < len(titles):
        titles = {name: name for name in parts}
    single = {name: part for name, part in parts.items() if not part.coordinates()}
    page.summary_table({titles[name]: part for name, part in single.items()})
    if name := _headline(single):
        _name_the_best(page, parts[name], titles[name], DIRECTIONS[name.rpartition("/")[2]])
        by_loop = parts.get(f"{name}_by_loop", parts[name])
        by_loop = by_loop if by_loop.coordinates() == ["loop"] else parts[name]
        _against_flops(page, parts[name], by_loop, titles[name])
    for name, part in parts.items():
        coordinates = part.coordinates()
        if len(coordinates) == 1 and all(coordinates[0] in row for row in part.rows):
            page.curves(name, {titles[name]: part}, coordinates[0], caption=_which_way(name))
        elif coordinates:
            page.text(f"{titles[name]} varies with {' and '.join(coordinates)}: see results.csv.")


def _which_way(name: str) -> str:
    direction = DIRECTIONS.get(name.rpartition("/")[2].partition("_by_")[0], 0)
    return {0: "", 1: "Higher is better.", -1: "Lower is better."}[direction]


def _headline(parts: dict[str, Results]) -> str | None:
    """Of those whose direction is known: the one that most conditions have, held out if it can."""
    known = [name for kind in DIRECTIONS for name in parts if name.rpartition("/")[2] == kind]
    conditions = {name: len(parts[name].learned().distinct("condition")) for name in known}
    return max(known, key=lambda name: (conditions[name], name.startswith("valid/")), default=None)


def _name_the_best(page: Page, part: Results, title: str, direction: int) -> None:
    scores: dict[str, list[float]] = {}
    for row in part.learned().rows:
        if math.isfinite(row["value"]):
            scores.setdefault(row["condition"], []).append(direction * row["value"])
    if len(scores) < 2:
        return
    best, *others = sorted(scores, key=lambda name: -np.mean(scores[name]))
    own, second = (part.where(condition=name).summary(".4g") for name in (best, others[0]))
    close = [name for name in others if max(scores[name]) >= min(scores[best])]
    if np.mean(scores[best]) == np.mean(scores[others[0]]):
        verdict = "They tie."
    elif min(map(len, scores.values())) < 2:
        verdict = "Where a condition has one seed, a gap may be chance: raise seeds."
    elif close:
        verdict = f"Its seeds overlap those of {', '.join(close)}, so the order is not settled."
    else:
        verdict = f"Each of its {len(scores[best])} seeds beats every seed of the others."
    runs = sum(run.condition == best and run.status != SEARCH for run in part.runs)
    if missing := runs - len(scores[best]):
        verdict += f" This leaves out {missing} of its runs."
    page.finding(
        f"{title} is {'highest' if direction > 0 else 'lowest'} for {best}, at {own}. "
        f"Next is {others[0]}, at {second}. {verdict}"
    )


def _against_flops(page: Page, final: Results, by_loop: Results, title: str) -> None:
    caption = "A token's FLOPs in one forward pass. A line runs one model at each depth."
    panels = {title: _having(by_loop, "flops_per_token")}
    page.curves("quality_by_flops_per_token", panels, "flops_per_token", caption=caption)
    # Drawn depths make seeds differ a little in cost, and they should still be one point.
    rows = _having(final, "training_flops").rows
    spent: dict[str, list[float]] = {}
    for row in rows:
        spent.setdefault(row["condition"], []).append(row["training_flops"])
    rows = [{**row, "training_flops": np.mean(spent[row["condition"]])} for row in rows]
    panels = {title: dataclasses.replace(final, rows=rows)}
    page.curves(
        "quality_by_training_flops",
        panels,
        "training_flops",
        caption="Each point is a whole run. Further left is cheaper.",
    )


def _having(part: Results, cost: str) -> Results:
    return dataclasses.replace(part, rows=[row for row in part.with_costs().rows if cost in row])
