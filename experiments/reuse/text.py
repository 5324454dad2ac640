"""A language model's loss against mean depth, under real exits by token."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.errors import require
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import find_readout
from loopjax.model.token_flops import forward_flops
from loopjax.report.results import Row
from loopjax_experiments.common.exits import Bench

CURVE_POINTS = 6


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.model.loops >= 4, "The reuse study halves the depth: model.loops starts at 4.")
    require(0 < options.flops_share <= 1, "measure.flops_share must be above 0 and at most 1.")
    for name in np.atleast_1d(options.readouts).tolist():
        find_readout(name)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    bench, loops = Bench(model, run, run.options.flops_share), model.loops
    whole = forward_flops(model.config, bench.length, loops)
    yield {"metric": "full_loss", "value": bench.metrics(bench.full, bench.verifying).loss}
    yield {"metric": "full_flops", "value": whole}
    for loop in range(1, loops + 1):
        loss = bench.metrics(Policy(loop), bench.verifying).loss
        yield {"metric": "loss_by_loop", "value": loss, "loop": loop}
    if run.condition == "lm_half":
        return

    for delay in np.atleast_1d(run.options.delays).tolist():
        if not (grid := bench.best(np.atleast_1d(run.options.readouts).tolist(), delay)):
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
