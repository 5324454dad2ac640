"""Choosing an exit threshold: which ones to try, and which of those tried is best."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from loopjax.errors import require

# Scores closer than this, relatively, may be one score rounded in two ways.
ROUNDING = 1e-5


class Point(NamedTuple):
    threshold: float
    accuracy: float
    depth: float


class Measured(Protocol):
    """A `Point` of a recording, or a trial with real exits. More `accuracy` is better."""

    @property
    def accuracy(self) -> float: ...
    @property
    def depth(self) -> float: ...


Tried = TypeVar("Tried", bound=Measured)


def candidates(
    scores: Float[np.ndarray, "..."], count: int, rounding: float = ROUNDING
) -> list[float]:
    """Rising: one below all finite scores, up to `count` spread among them, and one above all."""
    values = np.unique(scores[np.isfinite(scores)]).astype(np.float64)
    if not len(values):
        return []
    # Between scores and never on one, so that rounding in another run changes few exits.
    between = (values[1:] + values[:-1]) / 2
    places = np.linspace(0, len(between) - 1, min(count, len(between))).round().astype(int)
    wide = np.flatnonzero(np.diff(values) > rounding * np.abs(between))
    next_wide = np.unique(np.searchsorted(wide, places))
    return [values[0] - 1, *between[wide[next_wide[next_wide < len(wide)]]], values[-1] + 1]


def best_point(
    points: Iterable[Tried], *, accuracy: float | None = None, depth: float | None = None
) -> Tried | None:
    """The shallowest that reaches `accuracy`, or the most accurate within a mean `depth`."""
    require((accuracy is None) != (depth is None), "Give one target: an accuracy or a depth.")
    front = pareto_front(points)
    if accuracy is not None:
        return next((point for point in front if point.accuracy >= accuracy), None)
    return next((point for point in reversed(front) if depth and point.depth <= depth), None)


def bisected(
    thresholds: Sequence[float],
    measure: Callable[[float], Point],
    *,
    accuracy: float | None = None,
    depth: float | None = None,
) -> Point | None:
    """As `best_point`, from few measurements. The thresholds go from eager to careful."""
    low, high, tried = 0, len(thresholds), []
    while low < high:
        middle = (low + high) // 2
        tried.append(point := measure(thresholds[middle]))
        is_reached = best_point([point], accuracy=accuracy, depth=depth) is not None
        goes_deeper = is_reached if accuracy is None else not is_reached
        low, high = (middle + 1, high) if goes_deeper else (low, middle)
    return best_point(tried, accuracy=accuracy, depth=depth)


def pareto_front(points: Iterable[Tried]) -> list[Tried]:
    """The points more accurate than all shallower ones, by rising depth."""
    front: list[Tried] = []
    for point in sorted(points, key=lambda point: (point.depth, -point.accuracy)):
        if np.isfinite(point.accuracy) and (not front or point.accuracy > front[-1].accuracy):
            front.append(point)
    return front
