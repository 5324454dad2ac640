"""Objectives that weight every loop's loss: by a fixed prior over depth, or by the model's gate."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from loopjax.errors import UserError, require
from loopjax.halting.gates import take_share
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Fold, Trace
from loopjax.recurrence.plan import Plan
from loopjax.settings import Settings
from loopjax.training.objectives.terms import Terms


@dataclasses.dataclass(frozen=True)
class DepthPrior(Settings):
    """The sum over loops of `prior` times cross-entropy."""

    section = "objective"

    prior: Literal["uniform", "geometric"] = "geometric"
    rate: float = 0.3

    def check(self) -> None:
        require(0 < self.rate < 1, f"objective.rate must lie between 0 and 1, not {self.rate}.")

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
        sums = model.run(batch, plan, observe=summed).observed
        return {
            "loss": ((self.chances(plan) * sums).sum(), weights.sum()),
            "loss_last": (sums[plan.loops - 1], weights.sum()),
        }


@dataclasses.dataclass(frozen=True)
class Gated(DepthPrior):
    """The loss expected under each position's exit distribution, plus `beta` times a penalty.

    The penalty is minus the distribution's entropy (Ouro), or its KL from the prior (PonderNet).
    """

    penalty: Literal["entropy", "kl"] = "entropy"
    beta: float = 0.05

    def check(self) -> None:
        super().check()
        self.at_least(0, "beta")

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        _require_one_trajectory(model)
        if not isinstance(model, LoopedTransformer) or model.config.gate == "none":
            raise UserError("objective.kind='gate' needs a gate: set model.gate to linear or mlp.")
        plan, weights, [group] = batch["plan"], batch["weights"], model.groups
        reference = self.chances(plan) if self.penalty == "kl" else jnp.ones(plan.max_loops)

        def add(carry: tuple[Array, dict], at: At, state: PyTree) -> tuple[Array, dict]:
            remaining, sums = carry
            logit = group.gate_logit(state, at.iteration, plan.loops)
            chance, remaining = take_share(remaining, logit, at.iteration == plan.loops)
            values = {
                "loss_expected": model.losses(state, batch),
                "penalty": _log(chance) - _log(reference[at.iteration - 1]),
                "exit_loops": at.iteration,
            }
            return remaining, {n: sums[n] + (weights * chance * values[n]).sum() for n in sums}

        zeros = dict.fromkeys(("loss_expected", "penalty", "exit_loops"), jnp.zeros(()))
        sums = model.run(batch, plan, observe=Fold(add, (jnp.ones_like(weights), zeros))).observed[
            1
        ]
        sums["loss"] = sums["loss_expected"] + self.beta * sums["penalty"]
        return {name: (total, weights.sum()) for name, total in sums.items()}


def _log(chance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.log(jnp.maximum(chance, 1e-20))  # a saturated gate gives exactly 0


def _require_one_trajectory(model: Network) -> None:
    require(
        model.shares_prefix,
        "This objective weights the loops of one run, but this model's short runs are not the "
        "start of its long ones. Use objective.kind='last_loop', and draw config.depth.",
    )
