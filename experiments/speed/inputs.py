"""Makes what both sides of a comparison read: weights, batches, requests and a trained model."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import loopjax
from loopjax.config.run import RunConfig
from loopjax.evaluation.benchmarks import read_benchmark
from loopjax.families.loopformer.objective import Shortcut, draw_shortcut
from loopjax.tasks.mealy import MealyTask
from loopjax.training.example_flops import example_flops
from loopjax.training.step_inputs import step_keys
from loopjax_experiments.speed.abstract import make_learner
from loopjax_experiments.speed.sides import Job
from loopjax_experiments.speed.steps import random_text


def model(
    scratch: Path, config: str, overrides: Mapping[str, Any], steps: int, longest: bool = False
) -> Job:
    """Writes first weights, a batch and a recipe. The job gives a step's FLOPs.

    A shortcut has half of the loops, or is the `longest` that can be drawn.
    """
    learner = make_learner(config, overrides, jax.devices()[:1])
    run, sizes = learner.config, learner.config.transformer
    assert sizes
    with jax.set_mesh(learner.mesh):
        weights: Any = jax.device_get(learner.drawn(learner.shardings.parameters))
    np.savez(scratch / "weights.npz", **weights)
    if run.has_puzzles:
        batch = run.make_task().batch(0)
    else:
        batch = random_text(run) if run.task.kind == "text" else _longest_traces(run)
    np.savez(scratch / "batch.npz", **batch)
    short, draws = None, [(run.seed, [])] * steps  # type: ignore[var-annotated]
    if isinstance(learner.objective, Shortcut):
        short = sizes.loops - 1 if longest else sizes.loops // 2
        draws = [
            next(_shortcuts(learner.objective, sizes.loops, short, step)) for step in range(steps)
        ]
    recipe = {"config": config, "overrides": overrides, "draws": draws} | run.to_dict()
    recipe["objective"] = vars(learner.objective)
    (scratch / "recipe.json").write_text(json.dumps(recipe))
    rows, length = batch["weights"].shape
    return lambda: rows * example_flops(run, sizes, length, learner.loops, short)


def _shortcuts(
    objective: Shortcut, loops: int, short: int, step: int
) -> Iterator[tuple[int, list[float]]]:
    """The seeds at which `step` draws a shortcut of `short` loops, and its step sizes."""
    draw = jax.jit(draw_shortcut, static_argnums=(1, 2, 3))
    for seed in itertools.count():
        plan = draw(step_keys(seed, step)[2], loops, loops, objective.sampler)
        if plan.loops == short:
            yield seed, plan.step_size[:short].tolist()


def _longest_traces(run: RunConfig) -> dict[str, Any]:
    task: MealyTask = run.make_task()
    task.stage = len(task.stages) - 1
    batches = map(task.batch, itertools.count())
    return jax.device_get(next(batch for batch in batches if batch["loops"] == task.length))


def trained(scratch: Path, config: str, overrides: Mapping[str, Any]) -> Job:
    loopjax.train(config, scratch / "run", overrides)
    return lambda: None


def requests(scratch: Path, path: str, questions: int) -> Job:
    """Each question has five examples of its own, drawn as lm-evaluation-harness draws them."""
    [benchmark] = read_benchmark("arc_easy", path, shots=5, limit=questions)
    pairs = [(r.context, r.continuation) for item in benchmark.items for r in item.requests]
    (scratch / "requests.json").write_text(json.dumps(pairs))
    return lambda: None
