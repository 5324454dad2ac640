"""Objectives: `(model, batch, key) -> {name: (sum, weight)}`, with the trained one named `loss`.

Returning sums rather than means keeps gradients exact over micro-batches and devices. The trainer
adds two entries to the batch: `plan`, this step's depth, and `keys`, one for each example. `key`
is the same for all examples.
"""

import dataclasses
from collections.abc import Callable, Mapping

from jaxtyping import Array, Float, PRNGKeyArray

from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.model.plan import Plan
from loopjax.settings import Settings
from loopjax.training.halting import DepthPrior, Gated
from loopjax.training.ponder import Ponder
from loopjax.training.shortcut import Shortcut

Scalar = Float[Array, ""]
Terms = Mapping[str, tuple[Scalar, Scalar]]
Objective = Callable[[Network, Batch, PRNGKeyArray], Terms]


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


OBJECTIVES = {
    "last_loop": LastLoop,
    "progressive": Progressive,
    "prior": DepthPrior,
    "gate": Gated,
    "shortcut": Shortcut,
    "ponder": Ponder,
}
