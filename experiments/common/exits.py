"""The least loss that real exits by token reach within a share of a model's FLOPs."""

import bisect
import dataclasses
from collections.abc import Collection

from loopjax.analysis.diagnosis.advice import flops_share
from loopjax.analysis.diagnosis.examples import CHOOSING, VERIFYING, Examples, of_task
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.search import Sample, running_metrics, threshold_grids
from loopjax.config.run import parse_config
from loopjax.generation.policy import Policy
from loopjax.model.transformer import LoopedTransformer
from loopjax.studies.definition import Run
from loopjax_experiments.common.text import text_of

# A few batches tell readouts apart. The winner's threshold is then set on the whole half.
GLANCE = 4
# So that the other half, too, stays within the share.
HEADROOM = 0.99


def held_out(model: LoopedTransformer, run: Run) -> Examples:
    """A run's own text or task, in a form whose cost is a relative rise in loss."""
    config = parse_config(run.config)
    task = text_of(model, run) if config.task.kind == "text" else config.make_task()
    return dataclasses.replace(of_task(task), is_text=True)


class Bench:
    """Alternate held-out windows choose a policy, and the others measure it."""

    def __init__(self, model: LoopedTransformer, run: Run, share: float) -> None:
        self.passes, self.full = Passes(model, model.loops), Policy(model.loops)
        self.share, examples = HEADROOM * share, held_out(model, run)
        self.choosing, self.verifying = (
            [(b, self.passes.under(b, self.full)[0]) for b in examples.half(h, self.passes.shards)]
            for h in (CHOOSING, VERIFYING)
        )
        self.length = self.choosing[0][0]["inputs"].shape[1]

    def metrics(self, policy: Policy, sample: Sample) -> RunningMetrics:
        *_, metrics = running_metrics(self.passes, policy, sample, is_text=True)
        return metrics

    def flops(self, policy: Policy, metrics: RunningMetrics) -> float:
        return flops_share(self.passes, policy, metrics.depth, self.length) or 0

    def affordable(self, grid: list[Policy], sample: Sample) -> Policy | None:
        """The most careful policy within the share of FLOPs."""
        count = bisect.bisect(
            grid, self.share, key=lambda p: self.flops(p, self.metrics(p, sample))
        )
        return grid[count - 1] if count else None

    def best(self, readouts: Collection[str], delay: int) -> list[Policy] | None:
        """The grid of thresholds, for one of the readouts, with the least loss within the share."""
        glance, loops = self.choosing[:GLANCE], self.full.loops
        grids = (
            [Policy(loops, readout.name, threshold, delay) for threshold in thresholds]
            for readout, thresholds in threshold_grids(self.passes, self.choosing[0][0]).items()
            if readout.name in readouts
        )
        reached = [(own, policy) for own in grids if (policy := self.affordable(own, glance))]
        return min(reached, key=lambda pair: self.metrics(pair[1], glance).loss, default=[None])[0]
