"""A language model's loss against mean depth, under real exits by token."""

import bisect
import dataclasses
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.advice import flops_share
from loopjax.analysis.diagnosis.examples import CHOOSING, VERIFYING, of_task
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.search import Sample, running_metrics, threshold_grids
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import find_readout
from loopjax.model.flops import forward_flops
from loopjax.report.results import Row
from loopjax.tasks.text import TextData

# A few batches tell readouts apart. The winner's threshold is then set on the whole half.
GLANCE, CURVE_POINTS = 4, 6
# So that the other half, too, stays within the share.
HEADROOM = 0.99


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.model.loops >= 4, "The reuse study halves the depth: model.loops starts at 4.")
    require(0 < options.flops_share <= 1, "measure.flops_share must be above 0 and at most 1.")
    for name in np.atleast_1d(options.readouts).tolist():
        find_readout(name)


class Bench:
    """Alternate windows of the validation text choose a policy, and the others measure it."""

    def __init__(self, model: loopjax.LoopedTransformer, run: loopjax.Run) -> None:
        config = parse_config(run.config)
        self.length, self.passes = config.text_model()[1], Passes(model, model.loops)
        self.share, self.full = HEADROOM * run.options.flops_share, Policy(model.loops)
        cache, tokenizer = run.folder / "data", model.tokenizer
        data = TextData(
            config.data, length=self.length, batch_size=1, seed=0, cache=cache, tokenizer=tokenizer
        )
        examples = dataclasses.replace(of_task(data), is_text=True)
        self.choosing, self.verifying = (
            [(b, self.passes.under(b, self.full)[0]) for b in examples.half(h, self.passes.shards)]
            for h in (CHOOSING, VERIFYING)
        )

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

    def best(self, families: list[list[Policy]]) -> list[Policy] | None:
        """The grid that gives the least loss within the share."""
        glance = self.choosing[:GLANCE]
        reached = [(own, policy) for own in families if (policy := self.affordable(own, glance))]
        return min(reached, key=lambda pair: self.metrics(pair[1], glance).loss, default=[None])[0]


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    bench, loops = Bench(model, run), model.loops
    whole = forward_flops(model.config, bench.length, loops)
    yield {"metric": "full_loss", "value": bench.metrics(bench.full, bench.verifying).loss}
    yield {"metric": "full_flops", "value": whole}
    for loop in range(1, loops + 1):
        loss = bench.metrics(Policy(loop), bench.verifying).loss
        yield {"metric": "loss_by_loop", "value": loss, "loop": loop}
    if run.condition == "lm_half":
        return

    thresholds, names = threshold_grids(bench.passes, bench.choosing[0][0]), run.options.readouts
    for delay in np.atleast_1d(run.options.delays).tolist():
        families = [
            [Policy(loops, readout.name, threshold, delay) for threshold in own]
            for readout, own in thresholds.items()
            if readout.name in np.atleast_1d(names)
        ]
        if not (grid := bench.best(families)):
            continue
        about = {"delay": delay, "readout": grid[0].readout}
        if policy := bench.affordable(grid, bench.choosing):
            metrics = bench.metrics(policy, bench.verifying)
            values = {"loss": metrics.loss, "depth": metrics.depth, "threshold": policy.threshold}
            values["flops"] = whole * bench.flops(policy, metrics)
            yield from ({"metric": f"exit_{k}", "value": v, **about} for k, v in values.items())
        for place in np.unique(np.linspace(0, len(grid) - 1, CURVE_POINTS).astype(int)):
            metrics = bench.metrics(grid[place], bench.verifying)
            yield {
                "metric": "loss_by_depth",
                "value": metrics.loss,
                "depth": metrics.depth,
                **about,
            }
