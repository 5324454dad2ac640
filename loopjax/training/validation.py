"""Validation loss, bits per byte and accuracy at every depth."""

import math
from collections import defaultdict
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from loopjax.layers.parameters import Parameters
from loopjax.model.by_depth import read_by_depth
from loopjax.model.network import Batch, Network
from loopjax.model.predictions import judged, predict
from loopjax.model.spec import RunSpec, objective_batch
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batches import place_batch
from loopjax.parallel.sharding import gathered
from loopjax.recurrence.plan import Plan
from loopjax.tasks.mixture import SOURCE, TOO_LONG, TOO_LONG_TO_TRAIN
from loopjax.tasks.puzzles import PuzzleTask
from loopjax.tasks.task import Task
from loopjax.training.exchange import gathers_to_validate
from loopjax.training.objectives.dpo import Dpo
from loopjax.training.step import Learner
from loopjax.training.tuning import device_budget


def weighted_sums(
    model: Network, state: PyTree, batch: Batch, task: Task | None = None
) -> dict[str, Float[Array, ""]]:
    """A network with a loss of its own may have no classes to be right about."""
    if type(model).losses in (Network.losses, LoopedTransformer.losses):
        prediction = predict(model, state, batch)
        values = {"loss": prediction.loss, "accuracy": prediction.right}
        if isinstance(task, PuzzleTask):
            answers = prediction.answer[..., 0]
            verdicts = task.verdicts(batch["inputs"], batch["targets"], answers)
            verdicts |= {"accuracy": task.cell_accuracy(batch["targets"], answers)}
            shares = batch.get("shares", 1)
            values |= {name: (right * shares)[:, None] for name, right in verdicts.items()}
        elif "scored_whole" in batch:
            values["solved"] = judged(batch, prediction.right)
    else:
        values = {"loss": model.losses(state, batch)}
    values |= {name: values["loss"] * rows for name, rows in _sources(batch).items()}
    return {name: (value * batch["weights"]).sum() for name, value in values.items()}


def _sources(batch: Batch) -> dict[str, Bool[Array, "batch 1"]]:
    return {name: rows[:, None] for name, rows in batch.items() if name.startswith(SOURCE)}


class Validator:
    def __init__(self, learner: Learner, task: Task | None = None) -> None:
        config, self.mesh, self.loops = learner.config, learner.mesh, learner.skeleton.loops
        trained = range(1, max(self.loops, config.depth.deepest(self.loops)) + 1)
        self.depths = sorted({*trained, *config.train.validate_loops})
        deepest = self.depths[-1]
        wanted = np.isin(np.arange(1, deepest + 1), self.depths)
        gathers = gathers_to_validate(learner, device_budget(learner))

        def score(parameters: Parameters, batch: Batch) -> dict[str, Float[Array, " deepest"]]:
            if gathers:
                parameters = gathered(parameters, learner.shardings.parameters)
            model = learner.network(parameters)

            def read(state: PyTree) -> PyTree:
                return weighted_sums(model, state, batch, task)

            return read_by_depth(model, batch, deepest, read, None if wanted.all() else wanted)[0]

        self.score = jax.jit(score)

    def __call__(self, parameters: Parameters, batches: Iterable[Batch]) -> dict[str, float]:
        """Each metric at the trained depth as `valid/NAME`, and at depth N as `valid/NAME_at_N`.

        Of several sources, each has its loss at the trained depth in `valid/sources/SOURCE/loss`.
        """
        sums, weight, size, too_long = [], 0.0, 0.0, {}
        by_source = defaultdict[str, float](float)
        for batch in batches:
            sums.append(self.score(parameters, place_batch(batch, self.mesh)))
            weight += float(batch["weights"].sum())
            size += float(batch["bytes"].sum()) if "bytes" in batch else 0
            too_long = {k: int(batch[k]) for k in (TOO_LONG, TOO_LONG_TO_TRAIN) if k in batch}
            for name, rows in _sources(batch).items():
                by_source[name] += float((batch["weights"] * rows).sum())
            if len(sums) > 1:
                sums[-2] = jax.device_get(sums[-2])  # keeps the device at most one batch ahead
        metrics = {}
        for name, summed, divisor in (
            ("loss", "loss", weight),
            ("bits_per_byte", "loss", size * math.log(2)),
            ("accuracy", "accuracy", weight),
            ("solved", "solved", weight),
            ("exact_match", "exact_match", weight),
        ):
            if divisor and summed in sums[0]:
                values = np.sum([each[summed] for each in sums], 0, np.float64) / divisor
                metrics[f"valid/{name}"] = float(values[self.loops - 1])
                metrics |= {f"valid/{name}_at_{n}": float(values[n - 1]) for n in self.depths}
        for name, divisor in by_source.items():
            if divisor:
                total = np.sum([each[name] for each in sums], 0, np.float64)[self.loops - 1]
                metrics[f"valid/{name}/loss"] = float(total / divisor)
        return metrics | {f"valid/{key}": count for key, count in too_long.items()}


class PairValidator:
    """DPO's own loss and accuracy on the held-out pairs, at the trained depth."""

    def __init__(self, learner: Learner, objective: Dpo) -> None:
        self.mesh = learner.mesh

        def score(parameters: Parameters, taught: Parameters, batch: Batch) -> PyTree:
            model = learner.network(parameters)
            given = objective_batch(batch, RunSpec(Plan.fixed(model.loops)))
            teacher = learner.teacher_network(parameters, taught)
            terms = objective(model, given, jax.random.key(0), teacher)
            return {"loss": terms["loss"], "accuracy": terms["preference_accuracy"]}

        self.score = jax.jit(score)

    def __call__(
        self, parameters: Parameters, taught: Parameters, batches: Iterable[Batch]
    ) -> dict[str, float]:
        sums = defaultdict[str, np.ndarray](lambda: np.zeros(2))
        for batch in batches:
            terms = jax.device_get(self.score(parameters, taught, place_batch(batch, self.mesh)))
            for name, term in terms.items():
                sums[name] += term
        return {f"valid/preference_{name}": total / pairs for name, (total, pairs) in sums.items()}
