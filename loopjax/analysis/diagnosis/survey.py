"""Compute, retain, reuse and geometry: what one reading of the examples finds."""

import collections
import math
from collections.abc import Iterator

import jax
import numpy as np

from loopjax.analysis.answers import arrival_loops
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.motion import MEASURES, fate
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.backend import compute_dtype
from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction, judged
from loopjax.report.results import Row

REACH = 4
# A model retains if no greater depth loses more than this share of its right answers.
LOST = 0.1
# Longer ones are tried at half as much again each time, since each costs two passes.
EVERY_DELAY_TO = 8

PLAIN, CACHED, FROZEN, EXITED = "plain", "cached", "frozen", "exited"


def why_no_retention(passes: Passes) -> str | None:
    if passes.loops == 1:
        return "this model has no loop"
    if passes.config and passes.config.reads_schedule:
        return (
            "this model divides a fixed time among its loops, so more loops would be finer steps, "
            "and not later ones"
        )
    if passes.config and passes.config.depth_limit:
        return f"this model has {passes.config.depth_limit} for only {passes.config.loops} loops"
    return None


def why_no_reuse(passes: Passes, batch: Batch) -> str | None:
    if passes.config and passes.config.reads_schedule:
        return (
            "this model's steps depend on its total number of loops, so a state before the last "
            "loop is not an answer"
        )
    answers = batch["has_answer"].reshape(len(batch["has_answer"]), -1).sum(1)
    return "each example has one answer, which no later one reads" if answers.max() < 2 else None


def delays_to_try(loops: int) -> list[int]:
    """A delay of `loops - 1` stops nothing."""
    delays = list(range(EVERY_DELAY_TO + 1))
    while delays[-1] < loops:
        delays.append(delays[-1] * 3 // 2)
    return [delay for delay in delays if delay < loops - 1]


class Survey:
    def __init__(self, passes: Passes, first: Batch, is_text: bool) -> None:
        self.passes, self.loops = passes, passes.loops
        self.no_retention, self.no_reuse = why_no_retention(passes), why_no_reuse(passes, first)
        self.deepest = self.loops * (1 if self.no_retention else REACH)
        self.delays = [] if self.no_reuse else delays_to_try(self.loops)
        exits = passes.config and not passes.config.halts_by_row
        self.forms = (CACHED, FROZEN, EXITED) if exits else (CACHED, FROZEN)
        self.by_loop = [RunningMetrics(is_text) for _ in range(self.deepest)]
        self.stopped: dict[tuple[str, int], RunningMetrics] = collections.defaultdict(
            lambda: RunningMetrics(is_text)
        )
        routes = passes.config and passes.config.routes
        self.with_hindsight = RunningMetrics(is_text) if routes else None
        self._arrivals, self._lost = np.zeros(self.loops), np.zeros(self.deepest)
        self._motion, self._right = {name: np.zeros(self.deepest) for name in MEASURES}, 0.0

    def add(self, batch: Batch) -> Prediction:
        """Returns the predictions at every depth."""
        every, motion = self.passes.survey(batch, self.deepest)
        full = at_depth(every, self.loops)
        if self.with_hindsight:
            self.with_hindsight.add(batch, self.passes.with_hindsight(batch), full)
        for loop, metrics in enumerate(self.by_loop, 1):
            metrics.add(batch, at_depth(every, loop), full)
        right = batch["weights"] * judged(batch, full.right)
        self._right += right.sum(dtype=np.float64)
        self._lost += (right * ~judged(batch, every.right)).reshape(self.deepest, -1).sum(1)
        for name in MEASURES:
            self._motion[name] += motion[name]

        arrival = arrivals(every, self.loops)
        self._arrivals += np.bincount(arrival[batch["has_answer"]] - 1, minlength=self.loops)
        for delay in self.delays:
            after = np.where(batch["has_answer"], arrival + delay, self.loops).clip(max=self.loops)
            for form in self.forms:
                if form == CACHED:
                    own = at_depth(every, after)
                else:
                    own = self.passes.stopped(batch, after, exits=form == EXITED)
                self.stopped[form, delay].add(batch, own, full, after)
        return every

    def safe_delay(self, form: str, tolerance: float) -> int | None:
        """The least from which every delay that was tried is within `tolerance`."""
        safe = None
        for delay in reversed(self.delays):
            if not self.stopped[form, delay].cost <= tolerance:
                break
            safe = delay
        return safe

    def rows(self, tolerance: float) -> Iterator[Row]:
        for loop, metrics in enumerate(self.by_loop, 1):
            yield from metric_rows(PLAIN, metrics, loop=loop)
        if self.with_hindsight:
            yield row(PLAIN, "loss_with_hindsight", self.with_hindsight.loss)
        shares = self._arrivals / self._arrivals.sum()
        for loop, share in enumerate(shares, 1):
            yield row(PLAIN, "arrival_share", share, loop=loop)
        yield row(PLAIN, "mean_arrival", shares @ np.arange(1, self.loops + 1))
        if not self.no_retention and self._right:
            lost = self._lost[self.loops - 1 :] / self._right
            for loop, share in enumerate(lost, self.loops):
                yield row(PLAIN, "lost_share", share, loop=loop)
            yield row(PLAIN, "retains", lost.max() <= LOST)
        for (form, delay), metrics in self.stopped.items():
            yield from metric_rows(form, metrics, delay=delay)
            yield row(form, "mean_depth", metrics.depth, delay=delay)
        for form in self.forms if self.delays else ():
            safe = self.safe_delay(form, tolerance)
            yield row(form, "safe_delay", math.nan if safe is None else safe)
        yield from self._geometry()

    def _geometry(self) -> Iterator[Row]:
        count = self._arrivals.sum() * (self.passes.config.groups if self.passes.config else 1)
        means = {name: total / count for name, total in self._motion.items()}
        for name, values in means.items():
            for loop, value in enumerate(values, 1):
                if loop > 1 or name != "turn_cosine":
                    yield row(PLAIN, name, value, loop=loop)
        with jax.set_mesh(self.passes.mesh):
            dtype = compute_dtype(self.passes.config.dtype if self.passes.config else "float32")
        if found := fate(means, self.loops, float(jax.numpy.finfo(dtype).eps)):
            yield from (row(PLAIN, n, n == found) for n in ("converges", "stalls", "drifts"))


def at_depth(every: Prediction, depths: int | np.ndarray) -> Prediction:
    """One depth for all positions, or one for each."""
    places = np.indices(depths.shape, sparse=True) if isinstance(depths, np.ndarray) else ()
    return jax.tree.map(lambda x: x[depths - 1, *places], every)


def arrivals(every: Prediction, loops: int) -> np.ndarray:
    return arrival_loops(every.answer[:loops]).max(-1)


def row(condition: str, metric: str, value: object, **coordinates: object) -> Row:
    number = float(value)  # type: ignore[arg-type]
    return {"condition": condition, "seed": 0, "metric": metric, "value": number, **coordinates}


def metric_rows(condition: str, metrics: RunningMetrics, **coordinates: object) -> Iterator[Row]:
    for metric in ("loss", "accuracy", "cost"):
        yield row(condition, metric, getattr(metrics, metric), **coordinates)
