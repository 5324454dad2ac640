"""Whether a token meets other experts in later loops."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.survey import row
from loopjax.model.network import Batch
from loopjax.report.results import Row

# The model's own routing, and one that draws each loop's experts anew, evenly and at random.
ROUTED, BY_CHANCE = "experts", "experts_by_chance"
MEASURES = ("experts_met", "experts_changed")


def expert_sums(
    chosen: Int[np.ndarray, "loops routes chosen"], experts: int
) -> Float[np.ndarray, "2 loops"]:
    """The distinct experts so far, and the share of a loop's that the loop before did not have."""
    met = before = np.zeros((chosen.shape[1], experts), bool)
    sums = []
    for own in chosen:
        now = np.zeros_like(met)
        np.put_along_axis(now, own, True, 1)
        met = met | now
        sums.append((met.sum(), (now & ~before).sum() / chosen.shape[-1]))
        before = now
    return np.transpose(sums)


class ExpertUse:
    """Means over the tokens, and over the layers of the loop."""

    def __init__(self, passes: Passes) -> None:
        config = passes.config
        assert config and config.experts
        self.passes, self.experts, self.chosen = passes, config.experts, config.experts_per_token
        self.reason = "its tokens skip loops" if config.routes else None
        self._sums, self._routes = np.zeros((len(MEASURES), passes.loops)), 0

    def add(self, batch: Batch) -> None:
        if self.reason:
            return
        chosen = self.passes.experts(batch)
        tokens = chosen[:, :, :, -batch["live"].shape[1] :][:, :, batch["live"]]
        routes = tokens.reshape(len(tokens), -1, self.chosen)
        self._sums += expert_sums(routes, self.experts)
        self._routes += routes.shape[1]

    def rows(self) -> Iterator[Row]:
        if self.reason:
            return
        passed_over = 1 - self.chosen / self.experts
        for loop, own in enumerate((self._sums / self._routes).T, start=1):
            by_chance = self.experts * (1 - passed_over**loop), passed_over
            for condition, (met, changed) in ((ROUTED, own), (BY_CHANCE, by_chance)):
                yield row(condition, "experts_met", met, loop=loop)
                if loop > 1:
                    yield row(condition, "experts_changed", changed, loop=loop)
