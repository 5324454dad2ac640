"""Mealy machines: stopped at the oracle's arrival, as in a diagnosis, and by a readout."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import loopjax
from loopjax.analysis.diagnosis.examples import of_task
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.survey import Survey, at_depth
from loopjax.layers.linear import Hidden
from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction, predict
from loopjax.recurrence.loop import At
from loopjax.report.results import Row
from loopjax.runs.saved import saved_task
from loopjax_experiments.mealy.guesser import guessed


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    examples = of_task(saved_task(None, run.config))
    passes = Passes(model, examples.loops or model.loops)
    batches = [batch for _, batch in examples.batches(passes.shards)]
    survey, plan = Survey(passes, batches[0], is_text=False), loopjax.Plan.fixed(passes.loops)
    online = {delay: RunningMetrics(is_text=False) for delay in survey.delays}
    for batch in batches:
        full = at_depth(survey.add(batch), passes.loops)
        for delay, metrics in online.items():
            own, depths = _frozen_when_sure(model, batch, plan, run.options.confidence, delay)
            metrics.add(batch, jax.device_get(own), full, jax.device_get(depths))

    learned = survey.by_loop[passes.loops - 1].accuracy >= run.options.learned_accuracy
    yield {"metric": "learned", "value": learned}
    rows = jax.tree.map(lambda *each: np.concatenate(each), *batches)
    tokens, targets = (rows[name][rows["weights"].any(1)] for name in ("inputs", "targets"))
    floor = guessed(tokens, targets[:, -run.config.task.length :]).mean()
    yield {"metric": "guess_accuracy", "value": floor}
    for loop, metrics in enumerate(survey.by_loop, 1):
        yield {"metric": "endpoint_accuracy", "value": metrics.accuracy, "loop": loop}
    stopped = survey.stopped | {("online", delay): metrics for delay, metrics in online.items()}
    for (form, delay), metrics in stopped.items():
        yield {"metric": f"{form}_accuracy", "value": metrics.accuracy, "delay": delay}
        yield {"metric": f"{form}_depth", "value": metrics.depth, "delay": delay}


@jax.jit
def _frozen_when_sure(
    model: loopjax.Network,
    batch: Batch,
    plan: loopjax.Plan,
    confidence: Float[Array, ""],
    delay: Int[Array, ""],
) -> tuple[Prediction, Int[Array, "batch length"]]:
    """Each action is frozen `delay` loops after it is first as sure as `confidence`."""

    def edit(due: Array, at: At, old: Hidden, new: Hidden) -> tuple[Array, Hidden]:
        new = loopjax.Freeze(due)(None, at, old, new)[1]
        sure = batch["has_answer"] & (predict(model, new, batch).confidence >= confidence)
        return jnp.where(sure, jnp.minimum(due, at.iteration + delay), due), new

    last = jnp.full(batch["weights"].shape, plan.max_loops)
    outcome = model.run(batch, plan, loopjax.Fold(edit, last))
    return predict(model, outcome.state, batch), outcome.edited
