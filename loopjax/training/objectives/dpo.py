"""Direct preference optimization (Rafailov et al. 2023)."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import PositiveFloat

from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.model.output import Output
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings
from loopjax.tasks.preferences import REJECTED
from loopjax.training.objectives.terms import Terms, run

BySegment = Float[Array, "batch segments"]
# Rewards that differ by no more than rounding, as at the first step, count as half right.
TIE = 1e-4


@dataclasses.dataclass(frozen=True)
class Dpo(Settings):
    """Makes a chosen answer likelier than a rejected one, by more than the reference model does.

    It needs `task.kind=preferences`, and logs `preference_accuracy`, `reward_chosen` and
    `reward_rejected`. The reference is the model that the run began with, or `train.teacher`.

    Args:
        beta: An answer's reward is this times the log of its chance over the reference's.
    """

    section = "objective"
    needs_reference: ClassVar[bool] = True

    beta: PositiveFloat = 0.1

    def __call__(
        self, model: Network, batch: Batch, key: PRNGKeyArray, teacher: Network | None = None
    ) -> Terms:
        require(
            REJECTED + "inputs" in batch and teacher is not None,
            "objective.kind='dpo' needs the pairs of task.kind='preferences', and a reference "
            "model in train.teacher.",
        )
        assert teacher is not None
        twins = {name: batch[REJECTED + name] for name in batch if REJECTED + name in batch}
        good, output = self._rewards(model, teacher, batch)
        bad, _ = self._rewards(model, teacher, {**batch, **twins})

        is_answer = jnp.float32(batch["weights"] > 0)
        tokens = _by_segment(is_answer, batch["segments"])
        values = {
            "loss": -jax.nn.log_sigmoid(good - bad),
            "preference_accuracy": jnp.where(abs(good - bad) < TIE, 0.5, good > bad),
            "reward_chosen": good,
            "reward_rejected": bad,
        }
        is_pair = tokens > 0
        terms = {name: ((x * is_pair).sum(), is_pair.sum()) for name, x in values.items()}
        # Side losses are added to a sum over pairs, so each pair's tokens weigh 1 together.
        shares = is_answer / jnp.take_along_axis(tokens.clip(1), batch["segments"], 1)
        return terms | output.side_terms(shares)

    def _rewards(self, model: Network, reference: Network, side: Batch) -> tuple[BySegment, Output]:
        plan = side["plan"]
        output = run(model, side, plan)
        theirs = run(reference, side, reference_plan(reference, plan))
        # Token by token, since the difference of two long sums would lose digits.
        gains = reference.losses(theirs.state, side) - model.losses(output.state, side)
        return self.beta * _by_segment(gains * (side["weights"] > 0), side["segments"]), output


def reference_plan(reference: Network, plan: Plan) -> Plan:
    """The run's own start is compared at the step's depth, and another model at its own."""
    return Plan.fixed(reference.loops) if reference.is_teacher else plan


def _by_segment(
    values: Float[Array, "batch length"], segments: Int[Array, "batch length"]
) -> BySegment:
    # A product, as a GPU adds scattered values in no fixed order, and a run must resume exactly.
    owners = jax.nn.one_hot(segments, segments.shape[1] + 1)
    return (values[..., None] * owners).sum(1)
