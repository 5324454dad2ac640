"""A design's loss and costs at each depth, its diagnosis, and its loss under real exits."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.examples import VERIFYING
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.survey import EXITED, PLAIN, REACH, Survey
from loopjax.backend import compute_dtype
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import find_readout
from loopjax.model.cost import iteration_cost
from loopjax.model.network import Batch
from loopjax.model.token_flops import exit_flops, flops_at_depth
from loopjax.report.results import Row
from loopjax_experiments.common.exits import Bench, held_out
from loopjax_experiments.common.text import guess_loss
from loopjax_experiments.families.designs import parameters

DIAGNOSED = ("retains", "mean_arrival", "converges", "stalls", "drifts", "loss_with_hindsight")
TOLERANCE = 0.01


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.model.loops >= 4, "This study halves the depth: model.loops starts at 4.")
    require(config.task.kind in ("text", "arithmetic"), "task.kind must be text or arithmetic.")
    for name in np.atleast_1d(options.readouts).tolist():
        find_readout(name)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    """Every figure is of the half of the held-out rows that chooses nothing."""
    config, passes = model.config, Passes(model, model.loops)
    batches = list(held_out(model, run).half(VERIFYING, passes.shards))
    survey, length = Survey(passes, batches[0], is_text=True), batches[0]["inputs"].shape[1]
    for batch in batches:
        survey.add(batch)
    losses = {loop: each.loss for loop, each in enumerate(survey.by_loop, 1)}
    if config.reads_schedule:  # More loops are finer steps.
        deep = Passes(model, REACH * model.loops)
        finer = range(2 * model.loops, deep.loops + 1, model.loops)
        losses |= {loop: _under(deep, Policy(loop), batches).loss for loop in finer}
    yield from ({"metric": "loss_by_loop", "value": x, "loop": loop} for loop, x in losses.items())

    values, depth = {"loss": losses[model.loops]}, float(model.loops)
    if config.routes:
        depth = _under(passes, Policy(model.loops, "gate", 0.5), batches).depth
    layers = (
        config.prelude
        + config.coda
        + iteration_cost(config).block_passes
        * config.groups
        * (depth if config.cache_sharing == "none" else 1)
    )
    size = 2 * config.key_heads * config.head_width * compute_dtype(config.dtype).itemsize
    values |= {"depth": depth, "flops": flops_at_depth(config, length, depth)}
    values |= {
        "cache_bytes": layers * size,
        "matched_parameters": parameters(parse_config(run.config)),
    }
    values |= {"learning_rate": run.config.optimizer.learning_rate} | _floors(model, run)
    for row in survey.rows(TOLERANCE) if model.loops > 1 else ():
        if row["condition"] == PLAIN and row["metric"] in DIAGNOSED:
            values[row["metric"]] = row["value"]
        elif (row["condition"], row["metric"], row.get("delay")) == (EXITED, "cost", 0):
            values["cost_of_exit_on_arrival"] = row["value"]
    if run.condition in np.atleast_1d(run.options.exits):
        yield from _exits(model, run)
    yield from ({"metric": name, "value": value} for name, value in values.items())


def _under(passes: Passes, policy: Policy, batches: list[Batch]) -> RunningMetrics:
    metrics = RunningMetrics(is_text=True)
    for batch in batches:
        prediction, depths = passes.under(batch, policy)
        metrics.add(batch, prediction, prediction, depths)
    return metrics


def _floors(model: loopjax.LoopedTransformer, run: loopjax.Run) -> dict[str, float]:
    if run.config.task.kind == "text":
        return {"guess_loss": guess_loss(model, run)}
    least, guess = parse_config(run.config).make_task().floors(slice(VERIFYING, None, 2))
    return {"least_loss": least, "guess_loss": guess}


def _exits(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    bench = Bench(model, run, 0.5)
    grid = bench.best(np.atleast_1d(run.options.readouts).tolist(), delay=0)
    if grid and (policy := bench.affordable(grid, bench.choosing)) and policy.exit:
        metrics = bench.metrics(policy, bench.verifying)
        flops = exit_flops(model.config, bench.length, metrics.depth, policy.exit.readout)
        for name, value in (("exit_loss", metrics.loss), ("exit_flops", flops)):
            yield {"metric": name, "value": value, "readout": policy.readout}
