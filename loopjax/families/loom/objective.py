"""A loss after every few loops, whose gradient goes back no further than the loss before."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from loopjax.errors import require
from loopjax.model.network import Network
from loopjax.model.spec import Batch, spec_of
from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Fold, choose
from loopjax.settings import Loops, Settings
from loopjax.training.objectives.terms import Scalar, Terms

# The sum of the losses so far, and the last of them.
Losses = tuple[Scalar, Scalar]


@dataclasses.dataclass(frozen=True)
class Segmented(Settings):
    """The mean of the cross-entropies after each segment of loops. The next starts detached.

    It logs the last of them as `loss_last`.

    Args:
        segment_loops: The loops in a segment. The last segment may have fewer.
    """

    section = "objective"

    segment_loops: Loops = 3

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        require(
            model.shares_prefix,
            "objective.kind='segmented' needs a model with model.groups=1 that can predict after "
            "every iteration. Use objective.kind='last_loop'.",
        )
        plan, weights, zero = batch["plan"], batch["weights"], jnp.zeros(())

        def loss_of(state: PyTree) -> Scalar:
            return (model.losses(state, batch) * weights).sum()

        def cut(losses: Losses, at: At, old: PyTree, new: PyTree) -> tuple[Losses, PyTree]:
            ends = (at.iteration % self.segment_loops == 0) | (at.iteration == plan.loops)
            loss = jax.lax.cond(ends, loss_of, lambda state: zero, new)
            return (losses[0] + loss, loss), choose(ends, jax.lax.stop_gradient(new), new)

        output = model.forward(batch, spec_of(batch, plan).but(edit=Fold(cut, (zero, zero))))
        (total, last), segments = output.edited, -(-plan.loops // self.segment_loops)
        return {
            "loss": (total / segments, weights.sum()),
            "loss_last": (last, weights.sum()),
            **output.side_terms(weights),
        }


OBJECTIVES = {"segmented": Segmented}
