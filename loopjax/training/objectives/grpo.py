"""The policy gradient of GRPO (Shao et al. 2024), at the last loop or, as in RLTT, at every one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from pydantic import NonNegativeFloat

from loopjax.errors import UserError, require
from loopjax.halting.gates import exit_distribution
from loopjax.layers.linear import Hidden
from loopjax.model.chunks import in_chunks
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.network import Batch, Network
from loopjax.model.output import Output
from loopjax.model.spec import RunSpec, Span, spec_of
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.observers import Trace
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings, Unread
from loopjax.training.objectives.dpo import reference_plan
from loopjax.training.objectives.terms import Terms

ByToken = Float[Array, "batch length"]
# The batch's entries with a number for each answer, whose means are logged.
LOGGED = ("reward", "loops_used", "answer_tokens", "cut_answers", "varied_groups")
# The penalty is the exponential of a difference of logs, which one rare token could overflow.
MOST_LOG_RATIO = 20.0


@dataclasses.dataclass(frozen=True)
class Grpo(Settings):
    """Makes a sampled answer likelier if its reward is above the mean of its group.

    It needs `task.kind=rollouts`. The loss is a mean over all the tokens of a batch's answers.

    Args:
        beta: The weight of the KL divergence from the reference, at the last loop. The reference
            is the model that the run began with, or `train.teacher`. With 0 there is none.
        loop_weights: Which loops' readouts take the gradient: the last alone, all alike, loop t
            in proportion to t to the `power`, or each by the gate's chance of leaving there.
        power: That of the weights `rising`.
    """

    section = "objective"

    beta: NonNegativeFloat = 0.001
    loop_weights: Literal["last", "uniform", "rising", "gate"] = "last"
    power: NonNegativeFloat = 1.0

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if values["objective.loop_weights"] != "rising":
            yield ["objective.power"], "unless objective.loop_weights is 'rising'"
        if values["objective.beta"] == 0:
            yield ["train.teacher"], "with objective.beta=0"

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def __call__(
        self, model: Network, batch: Batch, key: PRNGKeyArray, teacher: Network | None = None
    ) -> Terms:
        if not ("advantage" in batch and isinstance(model, LoopedTransformer)):
            raise UserError("objective.kind='grpo' needs the answers of task.kind='rollouts'.")
        weights, spec = batch["weights"], _as_sampled(batch)
        last, weighted, output = self._log_probs(model, batch, spec)
        values = {
            "loss": -batch["advantage"][:, None] * weighted,
            "sampling_gap": abs(last - batch["sampled_log_probs"]),
        }
        if teacher is not None:
            if not isinstance(teacher, LoopedTransformer):
                raise UserError("objective.kind='grpo' needs a transformer in train.teacher.")
            theirs = teacher.forward(batch, spec.but(plan=reference_plan(teacher, spec.plan)))
            gap = (_log_probs(teacher, theirs.features, batch) - last) * (weights > 0)
            gap = jnp.minimum(gap, MOST_LOG_RATIO)
            values["kl"] = jnp.expm1(gap) - gap
            values["loss"] += self.beta * values["kl"]
        terms = {name: ((x * weights).sum(), weights.sum()) for name, x in values.items()}
        terms |= {name: (batch[name].sum(), jnp.float32(len(weights))) for name in LOGGED}
        return terms | output.side_terms(weights)

    def _log_probs(
        self, model: LoopedTransformer, batch: Batch, spec: RunSpec
    ) -> tuple[ByToken, ByToken, Output]:
        """Each token's at the last loop, and their weighted sum over the loops."""
        if self.loop_weights == "last":
            output = model.forward(batch, spec)
            last = _log_probs(model, output.features, batch)
            return last, last, output
        require(
            model.shares_prefix,
            f"objective.loop_weights={self.loop_weights!r} reads an answer after every loop, and "
            "this model has one only at the end of a run. Use 'last'.",
        )

        def read(state: PyTree) -> ByToken:
            return _log_probs(model, model.features(state, batch, spec), batch)

        output = model.forward(batch, spec.but(observe=Trace(read)))
        weighted = (self._shares(output, spec.plan) * jnp.moveaxis(output.observed, 0, -1)).sum(-1)
        return output.observed[spec.plan.loops - 1], weighted, output

    def _shares(self, output: Output, plan: Plan) -> Float[Array, "*positions iterations"]:
        if self.loop_weights == "gate":
            if output.gate_logits is None:
                raise UserError("objective.loop_weights='gate' needs a model with an exit gate.")
            # With a gradient, a bad answer would teach the gate to leave where it is least likely.
            return jax.lax.stop_gradient(exit_distribution(output.gate_logits[0], plan.loops))
        loops = jnp.arange(1, plan.max_loops + 1)
        power = self.power if self.loop_weights == "rising" else 0.0
        shares = jnp.where(loops <= plan.loops, (loops / plan.loops) ** power, 0)
        return shares / shares.sum()


def _as_sampled(batch: Batch) -> RunSpec:
    """The decoder draws no noise, routes causally, and may have let tokens leave early."""
    spec = spec_of(batch).but(keys=None, causal_routing=True)
    if "exit_loops" not in batch:
        return spec
    return spec.but(depth=Span(last=batch["exit_loops"], keeps_keys=True))


def _log_probs(model: LoopedTransformer, features: Hidden, batch: Batch) -> ByToken:
    head = model.for_chunks()

    def of_chunk(features: Hidden, targets: Int[Array, "batch chunk"]) -> ByToken:
        return -cross_entropy(head.logits(features) / batch["temperature"], targets)

    return in_chunks(of_chunk, model.config.classes, features, batch["targets"])
