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
from loopjax.limits import require_counts
from loopjax.model.cost import iteration_cost
from loopjax.model.network import Batch
from loopjax.model.token_flops import exit_flops, flops_at_depth
from loopjax.report.results import Row
from loopjax_experiments.common.exits import Bench, held_out
from loopjax_experiments.common.lookups import accuracy_rows
from loopjax_experiments.common.text import guess_loss
from loopjax_experiments.families.designs import DESIGNS, parameters

DIAGNOSED = ("retains", "mean_arrival", "converges", "stalls", "drifts", "loss_with_hindsight")
TOLERANCE = 0.01
NEXT_TOKEN = ("text", "lookups", "arithmetic")


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.model.loops >= 4, "This study halves the depth: model.loops starts at 4.")
    require(config.task.kind in NEXT_TOKEN, f"task.kind must be one of {', '.join(NEXT_TOKEN)}.")
    require_counts(1, **{"measure.hard_lookups": options.hard_lookups})
    for delay in np.ravel(options.delays).tolist():
        require_counts(0, **{"measure.delays": delay})
    for name in np.atleast_1d(options.readouts).tolist():
        find_readout(name)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    """Every figure is of the half of the held-out rows that chooses nothing."""
    config, passes = model.config, Passes(model, model.loops)
    batches = list(held_out(model, run).half(VERIFYING, passes.shards))
    length, is_diagnosed = batches[0]["inputs"].shape[1], run.condition in (*DESIGNS, "own")
    if is_diagnosed and model.loops > 1:
        yield from _diagnosis(passes, batches)
    else:
        losses = {n: _under(passes, Policy(n), batches).loss for n in range(1, model.loops + 1)}
        yield from _by_loop(losses)

    depth = float(model.loops)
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
    values = {"loss": _under(passes, Policy(model.loops), batches).loss}
    values |= {"depth": depth, "flops": flops_at_depth(config, length, depth)}
    values |= {
        "cache_bytes": layers * size,
        "matched_parameters": parameters(parse_config(run.config)),
    }
    values |= {"learning_rate": run.config.optimizer.learning_rate} | _floors(model, run)
    yield from accuracy_rows(passes, Policy(model.loops), batches, run)
    if run.condition in np.atleast_1d(run.options.exits):
        yield from _exits(model, run)
    yield from ({"metric": name, "value": value} for name, value in values.items())


def _by_loop(losses: dict[int, float]) -> Iterator[Row]:
    return ({"metric": "loss_by_loop", "value": x, "loop": loop} for loop, x in losses.items())


def _diagnosis(passes: Passes, batches: list[Batch]) -> Iterator[Row]:
    survey = Survey(passes, batches[0], is_text=True)
    for batch in batches:
        survey.add(batch)
    losses = {loop: each.loss for loop, each in enumerate(survey.by_loop, 1)}
    if passes.config and passes.config.reads_schedule:  # More loops are finer steps.
        deep = Passes(passes.model, REACH * passes.loops)
        finer = range(2 * passes.loops, deep.loops + 1, passes.loops)
        losses |= {loop: _under(deep, Policy(loop), batches).loss for loop in finer}
    yield from _by_loop(losses)
    for row in survey.rows(TOLERANCE):
        if row["condition"] == PLAIN and row["metric"] in DIAGNOSED:
            yield {"metric": row["metric"], "value": row["value"]}
        elif (row["condition"], row["metric"], row.get("delay")) == (EXITED, "cost", 0):
            yield {"metric": "cost_of_exit_on_arrival", "value": row["value"]}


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
    """Under the rule that does best, within half the FLOPs, on the half that chooses."""
    bench, readouts = Bench(model, run, 0.5), np.atleast_1d(run.options.readouts).tolist()
    grids = (bench.best(readouts, delay) for delay in np.ravel(run.options.delays).tolist())
    policies = [bench.affordable(grid, bench.choosing) for grid in grids if grid]
    losses = {each: bench.metrics(each, bench.choosing).loss for each in policies if each}
    if not losses:
        return
    policy = min(losses, key=losses.__getitem__)
    metrics, rule = bench.metrics(policy, bench.verifying), policy.exit
    flops = exit_flops(model.config, bench.length, metrics.depth, rule and rule.readout)
    rows = [{"metric": "loss", "value": metrics.loss}, {"metric": "flops", "value": flops}]
    rows += accuracy_rows(bench.passes, policy, [batch for batch, _ in bench.verifying], run)
    about = {"readout": policy.readout, "delay": policy.delay}
    yield from ({**row, **about, "metric": f"exit_{row['metric']}"} for row in rows)
