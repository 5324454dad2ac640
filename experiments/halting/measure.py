"""Every readout on one trained trajectory. docs/reference/metrics.md defines the metrics."""

import dataclasses
import tempfile
import timeit
from collections.abc import Iterator

import jax
import numpy as np

import loopjax
from loopjax.analysis.thresholds import Point, best_point
from loopjax.config.overrides import override
from loopjax.config.run import TASKS, parse_config
from loopjax.halting.readouts import ORACLE
from loopjax.model.network import Batch
from loopjax.report.results import Row
from loopjax.tasks.questions import EVEN_ODDS
from loopjax_experiments.halting.guessers import distinct_questions, guess_accuracy

TARGET = 0.95
BUDGET_STEP = 0.125
# The best of all real readouts for each target, as chosen on validation data.
FRONT = "pareto_front"
TIMED_READOUT = "top1"
SPLITS = ("validation", "test")


def measure(model: loopjax.Network, run: loopjax.Run) -> Iterator[Row]:
    task, _, trajectory = run.condition.partition("_")
    for row in _measure(model, run):
        yield {**row, "task": task, "trajectory": trajectory}


def _measure(model: loopjax.Network, run: loopjax.Run) -> Iterator[Row]:
    task = parse_config(run.config).task.make(TASKS, batch_size=1, seed=0)
    splits = [task.held_out(split, run.options.examples) for split in SPLITS]
    validation, test = (_record(model, split) for split in splits)
    right = _right_as_trained(test)
    yield {"metric": "accuracy", "value": right.mean()}
    yield {"metric": "guess_accuracy", "value": guess_accuracy(task, splits[1])}
    yield {"metric": "distinct_questions", "value": distinct_questions(task, splits[1])}
    yield from _by_difficulty("accuracy_by_difficulty", right, splits[1])
    for loop, at_loop in enumerate(test.right, 1):
        yield {"metric": "accuracy_by_loop", "value": at_loop.mean(), "loop": loop}
    if model.loops == 1:  # the control, which has nothing to halt
        return
    yield {"metric": "learned", "value": right.mean() >= run.options.learned_accuracy}
    yield from _real_exits(model, validation, test, splits[1], run.options.timings)
    for kind in ("linear", "mlp"):
        refitted = _refit_gate(run, kind)
        validation, test = (
            dataclasses.replace(
                old, scores={**old.scores, f"refit_{kind}": _record(refitted, split).scores["gate"]}
            )
            for old, split in zip((validation, test), splits, strict=True)
        )
    yield from _readouts(validation, test, splits[1])


def _record(model: loopjax.Network, split: Batch) -> loopjax.Trajectory:
    asked = split["weights"].argmax(1)
    return loopjax.record(model, split["inputs"], split["targets"], decide_at=asked)


def _refit_gate(run: loopjax.Run, kind: str) -> loopjax.Network:
    """A new gate with the joint runs' objective, on fresh training examples and frozen weights."""
    config, recipe = override(run.config, {}), loopjax.load_config("finetune:gate")
    config.objective, config.optimizer, config.init = (
        recipe.objective,
        recipe.optimizer,
        recipe.init,
    )
    changes = {
        "init.source": str(run.folder),
        "init.gate": kind,
        "model.gate": kind,
        "task.stage_steps": 0,
        "train.steps": run.options.gate_steps,
        "optimizer.learning_rate": run.options.gate_learning_rate,
    }
    with tempfile.TemporaryDirectory() as folder:
        return loopjax.train(override(config, changes), folder)


def _right_as_trained(test: loopjax.Trajectory) -> np.ndarray:
    """At the last loop, or where a gate says: it may keep different answers at different loops."""
    if "gate" not in test.readouts:
        return test.right[-1]
    return np.take_along_axis(test.right, test.exits("gate", EVEN_ODDS)[None] - 1, 0)[0]


def _by_difficulty(metric: str, values: np.ndarray, split: Batch, **at: str) -> Iterator[Row]:
    for level in np.unique(split["difficulty"]):
        value = values[split["difficulty"] == level].mean()
        yield {"metric": metric, "value": value, "difficulty": level, **at}


def _readouts(
    validation: loopjax.Trajectory, test: loopjax.Trajectory, split: Batch
) -> Iterator[Row]:
    sweeps = {name: validation.sweep(name) for name in validation.readouts}
    owners: dict[str, dict[Point, str]] = {
        name: dict.fromkeys(points, name) for name, points in sweeps.items()
    }
    owners[FRONT] = {point: name for name in sweeps if name != ORACLE for point in sweeps[name]}
    for label, owner in owners.items():
        for budget in np.arange(1, len(test.right) + BUDGET_STEP / 2, BUDGET_STEP):
            if chosen := best_point(owner, depth=budget):
                found = test.at(owner[chosen], chosen.threshold)
                at = {"readout": label, "budget": budget, "depth": found.depth}
                yield {"metric": "accuracy_by_depth", "value": found.accuracy, **at}

        chosen = best_point(owner, accuracy=TARGET)
        found95 = chosen and test.at(owner[chosen], chosen.threshold)
        yield {"metric": "depth_at_95", "value": found95 and found95.depth, "readout": label}
        if chosen and found95:
            at = {"readout": label, "threshold": chosen.threshold}
            yield {"metric": "accuracy_at_95", "value": found95.accuracy, **at}
            exits = test.exits(owner[chosen], chosen.threshold)
            yield from _by_difficulty("exit_depth", exits, split, readout=label)


def _real_exits(
    model: loopjax.Network,
    validation: loopjax.Trajectory,
    test: loopjax.Trajectory,
    split: Batch,
    timings: int,
) -> Iterator[Row]:
    """The while-loop on the test examples as one batch, at thresholds that span the depths."""

    def seconds(**rule: object) -> float:
        def call() -> None:
            jax.block_until_ready(model(split["inputs"], **rule))  # type: ignore[arg-type]

        return float(np.median(timeit.repeat(call, number=1, repeat=timings + 1)[1:]))

    full, asked = seconds(), split["weights"].argmax(1)
    yield {"metric": "seconds_without_exit", "value": full}
    points = validation.sweep(TIMED_READOUT)
    for budget in np.linspace(1, model.loops, 5):
        threshold = min(points, key=lambda point: abs(point.depth - budget)).threshold
        rule = {"readout": TIMED_READOUT, "threshold": threshold, "decide_at": asked}
        exits = np.asarray(model(split["inputs"], **rule).exit_loops)[0, :, 0]  # type: ignore[arg-type]
        at = {"readout": TIMED_READOUT, "budget": budget, "depth": exits.mean()}
        agree = exits == test.exits(TIMED_READOUT, threshold)
        yield {"metric": "exits_as_recorded", "value": agree.mean(), **at}
        yield {"metric": "latency", "value": seconds(**rule) / full, **at}
