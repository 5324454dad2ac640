"""Objectives that weight every loop's loss: by a fixed prior over depth, or by the model's gate."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, NonNegativeFloat

from loopjax.errors import UserError, require
from loopjax.halting.gates import exit_distribution
from loopjax.model.network import Batch, Network
from loopjax.recurrence.observers import Trace
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings, Unread
from loopjax.training.objectives.terms import Terms, run


@dataclasses.dataclass(frozen=True)
class DepthPrior(Settings):
    """The cross-entropy after every loop, with fixed weights.

    Args:
        prior: A distribution over depths, normalised over the loops that run.
        rate: The geometric prior's chance of stopping at each loop.
    """

    section = "objective"

    prior: Literal["uniform", "geometric"] = "geometric"
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.3

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if values["objective.prior"] == "uniform":
            yield ["objective.rate"], "with objective.prior='uniform'"

    def chances(self, plan: Plan) -> Float[Array, " iterations"]:
        """The prior, normalised over the iterations that run."""
        index = jnp.arange(plan.max_loops)
        ratio = 1.0 if self.prior == "uniform" else 1 - self.rate
        weights = jnp.where(index < plan.loops, ratio**index, 0)
        return weights / weights.sum()

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        _require_one_trajectory(model)
        plan, weights = batch["plan"], batch["weights"]
        summed = Trace(lambda state: (model.losses(state, batch) * weights).sum())
        output = run(model, batch, plan, summed)
        return {
            "loss": ((self.chances(plan) * output.observed).sum(), weights.sum()),
            "loss_last": (output.observed[plan.loops - 1], weights.sum()),
            **output.side_terms(weights),
        }


@dataclasses.dataclass(frozen=True)
class Gated(DepthPrior):
    """The loss expected under each position's exit distribution, plus a penalty.

    It needs `model.gate`, and logs `loss_expected`, `penalty` and the expected `exit_loops`.

    Args:
        penalty: Minus the distribution's entropy (Zhu et al. 2025), or its KL divergence from
            `prior`, as in PonderNet.
        beta: The penalty's weight.
    """

    penalty: Literal["entropy", "kl"] = "entropy"
    beta: NonNegativeFloat = 0.05

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["objective.penalty"] != "kl":
            yield ["objective.prior", "objective.rate"], "unless objective.penalty is 'kl'"

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        _require_one_trajectory(model)
        plan, weights = batch["plan"], batch["weights"]
        output = run(model, batch, plan, Trace(lambda state: model.losses(state, batch)))
        if output.gate_logits is None:
            raise UserError("objective.kind='gate' needs a gate: set model.gate to linear or mlp.")
        chances = exit_distribution(output.gate_logits[0], plan.loops)
        reference = self.chances(plan) if self.penalty == "kl" else jnp.ones(plan.max_loops)
        values = {
            "loss_expected": jnp.moveaxis(output.observed, 0, -1),
            "penalty": _log(chances) - _log(reference),
            "exit_loops": jnp.arange(1, plan.max_loops + 1),
        }
        sums = {name: (weights * (chances * x).sum(-1)).sum() for name, x in values.items()}
        sums["loss"] = sums["loss_expected"] + self.beta * sums["penalty"]
        return {name: (x, weights.sum()) for name, x in sums.items()} | output.side_terms(weights)


def _log(chance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.log(jnp.maximum(chance, 1e-20))  # a saturated gate gives exactly 0


def _require_one_trajectory(model: Network) -> None:
    require(
        model.shares_prefix,
        "This objective needs a prediction after every loop of one pass, and this model needs a "
        "separate pass for each depth. Use objective.kind='last_loop', and vary the depth with "
        "config.depth.",
    )
