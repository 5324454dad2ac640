"""Cross-entropy after the last loop, of one plan or of two."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from loopjax.model.network import Batch, Network
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings, Share, Unread
from loopjax.training.objectives.terms import Terms, run


def last_loop_terms(model: Network, batch: Batch, plan: Plan) -> Terms:
    output, weights = run(model, batch, plan), batch["weights"]
    total = (model.losses(output.state, batch) * weights).sum()
    return {"loss": (total, weights.sum()), **output.side_terms(weights)}


@dataclasses.dataclass(frozen=True)
class LastLoop(Settings):
    """The cross-entropy after the drawn depth."""

    section = "objective"

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        return last_loop_terms(model, batch, batch["plan"])


@dataclasses.dataclass(frozen=True)
class Progressive(Settings):
    """Bansal et al.'s loss, which adds a second run at the full depth.

    Args:
        alpha: The weight of the run at the drawn depth. The rest is on the second run.
    """

    section = "objective"

    alpha: Share = 0.01

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        varies = values["depth.ramp_steps"] or values["depth.gradient_loops"]
        if values["depth.kind"] == "fixed" and not varies:
            yield ["objective.alpha"], "with depth.kind='fixed', as both runs are then the same"

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        plan = batch["plan"]
        spare = plan.max_loops - model.loops
        full_plan = (
            Plan.fixed(batch["loops"] + spare, plan.max_loops)
            if "loops" in batch
            else Plan.fixed(plan.max_loops)
        )
        plans = full_plan.trained_as(plan), plan
        full, drawn = (last_loop_terms(model, batch, each) for each in plans)
        mixed = {
            name: ((1 - self.alpha) * total + self.alpha * drawn[name][0], weight)
            for name, (total, weight) in full.items()
        }
        return mixed | {"loss_full": full["loss"], "loss_drawn": drawn["loss"]}
