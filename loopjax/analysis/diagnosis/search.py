"""Finds the shallowest policies within a tolerance, by running them with real exits.

A recording would be cheaper, but it cannot see what a token's exit does to later tokens.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.tally import Tally
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import Readout
from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction

THRESHOLDS = 63
# In standard errors: the margin that a policy needs, and how bad a start ends its trial.
MARGIN, HOPELESS = 2, 3
ROWS_TO_JUDGE = 16

# Batches, each with the full run's prediction.
Sample = Sequence[tuple[Batch, Prediction]]


class Trial(NamedTuple):
    policy: Policy
    tally: Tally


def ladders(passes: Passes, batch: Batch) -> dict[Readout, list[float]]:
    """Each readout's thresholds, from the most eager to the most careful."""
    shares, found = np.linspace(0, 1, THRESHOLDS + 2)[1:-1], {}
    recorded = passes.readouts and passes.model.shares_prefix
    scores = passes.scores(batch)[:-1, batch["live"]] if recorded else None
    for index, readout in enumerate(passes.readouts):
        if scores is None:  # each layer has scores of its own
            values = shares if readout.name == "gate" else np.geomspace(1e-8, 2, THRESHOLDS)
        else:
            own = scores[..., index][np.isfinite(scores[..., index])]
            values = np.quantile(own, shares) if own.size else own
        found[readout] = sorted({float(f"{value:.7g}") for value in values}, reverse=readout.falls)
    return found


def running_tally(
    passes: Passes, policy: Policy, sample: Iterable[tuple[Batch, Prediction]], is_text: bool
) -> Iterator[Tally]:
    """The one tally, after each batch."""
    tally = Tally(is_text)
    for batch, full in sample:
        own, depths = passes.under(batch, policy)
        tally.add(batch, own, full, depths)
        yield tally


class Search:
    def __init__(self, passes: Passes, sample: Sample, is_text: bool, tolerance: float) -> None:
        self.passes, self.sample, self.is_text, self.tolerance = passes, sample, is_text, tolerance

    def finalists(self, delays: Sequence[int]) -> list[Trial]:
        """The best plain depth, readout of the state and readout of logits, shallowest first.

        Each of the three costs more a loop than the one before, so it must be shallower to count.
        """
        loops, found = self.passes.loops, list[Trial]()
        budgets = (self._try(Policy(budget), loops) for budget in range(1, loops))
        found += itertools.islice(filter(self._is_safe, budgets), 1)
        thresholds = ladders(self.passes, self.sample[0][0])
        for reads_logits in (False, True):
            ceiling, best = found[-1].tally.depth if found else loops, None
            for delay, readout in itertools.product(delays, thresholds):
                if readout.reads_logits == reads_logits and 1 + readout.compares + delay < ceiling:
                    ladder = [Policy(loops, readout.name, t, delay) for t in thresholds[readout]]
                    best = self._bisect(ladder, ceiling) or best
                    ceiling = best.tally.depth if best else ceiling
            found += [best] if best else []
        return found[::-1]

    def _bisect(self, ladder: list[Policy], ceiling: float) -> Trial | None:
        """The most eager that is safe, if it is shallower than `ceiling`."""
        low, high, best = 0, len(ladder), None
        while low < high:
            middle = (low + high) // 2
            trial = self._try(ladder[middle], ceiling)
            if trial.tally.depth >= ceiling:
                if self._is_hopeless(trial.tally):
                    break
                high = middle
            elif self._is_safe(trial):
                high, best, ceiling = middle, trial, trial.tally.depth
            else:
                low = middle + 1
        return best

    def _try(self, policy: Policy, ceiling: float) -> Trial:
        for tally in running_tally(self.passes, policy, self.sample, self.is_text):
            too_deep = tally.depth >= min(1.03 * ceiling, self.passes.loops)
            if tally.rows >= ROWS_TO_JUDGE and (too_deep or self._is_hopeless(tally)):
                break
        return Trial(policy, tally)

    def _is_hopeless(self, tally: Tally) -> bool:
        return not tally.cost - HOPELESS * tally.error <= self.tolerance

    def _is_safe(self, trial: Trial) -> bool:
        return trial.tally.cost + MARGIN * trial.tally.error <= self.tolerance
