"""Validation loss and bits per byte at every depth."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from loopjax.model.network import Batch, Network
from loopjax.model.parameters import Parameters
from loopjax.parallel.batches import place_batch
from loopjax.parallel.sharding import gathered
from loopjax.recurrence.observers import Trace
from loopjax.recurrence.plan import Plan
from loopjax.training.step import Learner


def summed_loss_by_depth(model: Network, batch: Batch, deepest: int) -> Float[Array, " deepest"]:
    """One pass where short runs are prefixes of long ones, and otherwise a pass for each depth."""

    def total(state: PyTree) -> Float[Array, ""]:
        return (model.losses(state, batch) * batch["weights"]).sum()

    if model.shares_prefix:
        return model.run(batch, Plan.fixed(deepest), observe=Trace(total)).observed
    return jax.lax.map(
        lambda loops: total(model.run(batch, Plan.fixed(loops, deepest)).state),
        jnp.arange(1, deepest + 1),
    )


class Validator:
    def __init__(self, learner: Learner) -> None:
        self.mesh, self.loops = learner.mesh, learner.skeleton.loops
        deepest = max(self.loops, learner.config.depth.deepest(self.loops))

        def score(parameters: Parameters, batch: Batch) -> Float[Array, " deepest"]:
            if learner.config.mesh.gather_once:
                parameters = gathered(parameters, self.mesh)
            return summed_loss_by_depth(learner.network(parameters), batch, deepest)

        self.score = jax.jit(score)

    def __call__(self, parameters: Parameters, batches: Iterable[Batch]) -> dict[str, float]:
        """`valid/loss` and `valid/bits_per_byte` at the trained depth, and each as `..._at_N`."""
        sums, weight, size = [], 0.0, 0.0
        for batch in batches:
            sums.append(self.score(parameters, place_batch(batch, self.mesh)))
            weight += float(batch["weights"].sum())
            size += float(batch["bytes"].sum()) if "bytes" in batch else 0
            if len(sums) > 1:
                sums[-2] = np.asarray(sums[-2])  # keeps the device at most one batch ahead
        nats = np.atleast_1d(np.sum(sums, axis=0, dtype=np.float64)).tolist()
        metrics = {}
        for name, divisor in (("loss", weight), ("bits_per_byte", size * math.log(2))):
            if divisor:
                values = [total / divisor for total in nats]
                metrics[f"valid/{name}"] = values[self.loops - 1]
                metrics |= {f"valid/{name}_at_{r}": value for r, value in enumerate(values, 1)}
        return metrics
