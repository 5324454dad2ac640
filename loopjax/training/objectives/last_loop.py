"""Cross-entropy after the last loop, of one plan or of two."""

import dataclasses

from jaxtyping import PRNGKeyArray

from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings
from loopjax.training.objectives.terms import Scalar, Terms


def summed_loss(model: Network, batch: Batch, plan: Plan) -> Scalar:
    return (model.losses(model.run(batch, plan).state, batch) * batch["weights"]).sum()


@dataclasses.dataclass(frozen=True)
class LastLoop(Settings):
    """Cross-entropy after the last loop of the step's plan."""

    section = "objective"

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        return {"loss": (summed_loss(model, batch, batch["plan"]), batch["weights"].sum())}


@dataclasses.dataclass(frozen=True)
class Progressive(Settings):
    """Bansal et al.'s loss: `alpha` on the drawn plan, and the rest on a run at its full depth."""

    section = "objective"

    alpha: float = 0.01

    def check(self) -> None:
        require(0 <= self.alpha <= 1, f"objective.alpha must lie in [0, 1], not {self.alpha}.")

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        plan, weight = batch["plan"], batch["weights"].sum()
        spare = plan.max_loops - model.loops
        full_plan = (
            Plan.fixed(batch["loops"] + spare, plan.max_loops)
            if "loops" in batch
            else Plan.fixed(plan.max_loops)
        )
        full, drawn = summed_loss(model, batch, full_plan), summed_loss(model, batch, plan)
        return {
            "loss": ((1 - self.alpha) * full + self.alpha * drawn, weight),
            "loss_full": (full, weight),
            "loss_drawn": (drawn, weight),
        }
