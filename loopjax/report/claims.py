"""A paper's claims, each judged from paired seeds and their spread."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from loopjax.errors import require
from loopjax.report.results import Results

HELD, NOT_HELD, INCONCLUSIVE, NOT_RUN = "held", "not held", "inconclusive", "not run"
# Each end of an interval is a one-sided test at 5%.
ONE_SIDED = 0.95


class Claim(NamedTuple):
    """A row of `page.claims`. With only its first two cells, it was not run."""

    claim: str
    published: str
    ours: str = ""
    floor: str = ""
    seeds: int = 0
    verdict: str = NOT_RUN

    def untested(self, why: str | None) -> "Claim":
        """Keeps the figures but gives no verdict, if there is a reason why they decide nothing."""
        return self._replace(verdict=f"untested: {why}") if why and self.seeds else self


def by_seed(part: Results) -> dict[int, float]:
    """Each seed's value. Runs that did not learn count, or a pass mark would decide the verdict."""
    values = {row["seed"]: row["value"] for row in part.rows}
    require(
        len(values) == len(part.rows),
        "A comparison takes one row for each seed: select one condition, metric and coordinate.",
    )
    return {seed: value for seed, value in values.items() if math.isfinite(value)}


def each_seed(part: Results, reduce: Callable[[list[float]], float]) -> Results:
    """One row for each run, from the values of its rows in their order."""
    runs: dict[tuple[str, int], list[float]] = {}
    for row in part.rows:
        runs.setdefault((row["condition"], row["seed"]), []).append(row["value"])
    rows = [{"condition": c, "seed": s, "value": reduce(own)} for (c, s), own in runs.items()]
    return dataclasses.replace(part, rows=rows)


def differences(more: Results | float, less: Results | float) -> list[float]:
    """`more` minus `less`, at each seed that both have. A number stands for every seed."""
    sides = [by_seed(side) if isinstance(side, Results) else side for side in (more, less)]
    seeds = [set(side) for side in sides if isinstance(side, dict)]
    require(seeds, "At least one side of a comparison must be measured results.")
    a, b = (side if isinstance(side, dict) else dict.fromkeys(seeds[0], side) for side in sides)
    return [a[seed] - b[seed] for seed in sorted(a.keys() & b.keys())]


def interval(gaps: Sequence[float]) -> tuple[float, float]:
    """Student's 90% interval for the mean. One seed has no spread, so it bounds nothing."""
    if len(gaps) < 2:
        return -math.inf, math.inf
    half = stdtrit(len(gaps) - 1, ONE_SIDED) * np.std(gaps, ddof=1) / math.sqrt(len(gaps))
    return float(np.mean(gaps) - half), float(np.mean(gaps) + half)


def mean_and_interval(gaps: Sequence[float], style: str = "+.3f") -> str:
    if not gaps:
        return NOT_RUN
    low, high = interval(gaps)
    spread = f" ({low:{style}} to {high:{style}})" if len(gaps) > 1 else ""
    return f"{np.mean(gaps):{style}}{spread}"


def verdict(gaps: Sequence[float], within: float | None = None) -> str:
    """Of the claim that the gaps are positive, or else that they lie `within` this much of zero."""
    if not gaps:
        return NOT_RUN
    low, high = interval(gaps)
    if within is None:
        holds, fails = low > 0, high <= 0
    else:
        holds, fails = -within <= low and high <= within, low > within or high < -within
    return HELD if holds else NOT_HELD if fails else INCONCLUSIVE


def compare(
    claim: str,
    published: str,
    first: Results | float,
    second: Results | float,
    *,
    expect: str = "higher",
    within: float | None = None,
    floor: Results | str = "",
    style: str = ".3f",
) -> Claim:
    """The claim that `first` is `higher` or `lower` than `second`, or `equal` to it.

    Args:
        claim, published: What the paper says, and its figures.
        first, second: One row for each seed, or a number.
        expect: `higher`, `lower` or `equal`.
        within: For `equal`, the greatest difference that counts as none. Say it in the claim.
        floor: What a trivial guesser, or noise, scores.
        style: The numbers' format.
    """
    require(expect in ("higher", "lower", "equal"), "expect is higher, lower or equal.")
    require(
        (expect == "equal") == (within is not None),
        "expect='equal' needs a margin in `within`, and 'higher' and 'lower' take none. "
        "Add or remove `within`.",
    )
    if not (gaps := differences(first, second)):
        return Claim(claim, published)
    paired = set.intersection(*(set(by_seed(s)) for s in (first, second) if isinstance(s, Results)))

    def mean(side: Results | float) -> str:
        own = by_seed(side) if isinstance(side, Results) else dict.fromkeys(paired, side)
        return format(np.mean([own[seed] for seed in paired]), style)

    ours = f"{mean(first)} against {mean(second)}"
    if len(gaps) > 1:
        low, high = (format(end, "+" + style.lstrip("+")) for end in interval(gaps))
        ours += f" (difference {low} to {high})"
    if isinstance(floor, Results):
        floor = format(np.mean(floor.values()), style) if floor.rows else ""
    signed = [-gap for gap in gaps] if expect == "lower" else gaps
    judged = Claim(claim, published, ours, floor, len(gaps), verdict(signed, within))
    return judged.untested(still_learning(first, second))


def still_learning(*sides: Results | float) -> str | None:
    """Why these rows support no verdict, if a run of theirs had not levelled off."""
    names: dict[str, None] = {}
    for side in sides:
        if isinstance(side, Results):
            used = {(row["condition"], row["seed"]) for row in side.rows}
            falling = (r for r in side.runs if r.is_falling and (r.condition, r.seed) in used)
            names |= dict.fromkeys(run.condition for run in falling)
    return f"{' and '.join(names)} had not levelled off" if names else None


def out_of_reach(claim: str, published: str, why: str) -> Claim:
    """A claim that needs more than the study has, such as a larger model."""
    return Claim(claim, published, verdict=f"untested: {why}")
