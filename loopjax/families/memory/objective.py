"""The objective of layers that loop on their own, and the figures that show whether they do."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import NonNegativeFloat

from loopjax.errors import UserError
from loopjax.halting.gates import exit_distribution
from loopjax.model.mechanism import Holder
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.settings import Settings
from loopjax.training.objectives.terms import Terms, run


@dataclasses.dataclass(frozen=True)
class Ponder(Settings):
    """The cross-entropy of a model whose layers each loop, plus a cost for looping.

    It logs both terms unweighted, as `loss_prediction` and `ponder`, and the routers' mean depth as
    `expected_loops`. For each layer L, counted from 0, it logs `expected_loops/layer_L`,
    `local_gate/layer_L`, `global_gate/layer_L` and, after the softplus,
    `step_scale/layer_L_loop_R`.

    Args:
        penalty: It multiplies (mean expected loops - 1) / (`model.loops` - 1). The paper's is 0.
    """

    section = "objective"

    penalty: NonNegativeFloat = 0.0

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        if not isinstance(model, LoopedTransformer) or model.config.gate != "router":
            raise UserError("objective.kind='ponder' needs routers: set model.gate to router.")
        plan, weights = batch["plan"], batch["weights"]
        output = run(model, batch, plan)
        assert output.gate_logits is not None
        depths = jnp.arange(1, plan.max_loops + 1)
        expected = (exit_distribution(output.gate_logits, plan.loops) * depths).sum(-1)

        values: dict[str, Array] = {"loss_prediction": model.losses(output.state, batch)}
        values["expected_loops"] = expected.mean(0)
        values["ponder"] = (values["expected_loops"] - 1) / jnp.maximum(1, plan.loops - 1)
        values["loss"] = values["loss_prediction"] + self.penalty * values["ponder"]
        gates = output.memory_gates or {}
        group: Holder
        for layer, group in enumerate(model.groups):
            values[f"expected_loops/layer_{layer}"] = expected[layer]
            for bank, openings in gates.items():
                values[f"{bank}_gate/layer_{layer}"] = openings[layer]
            if model.config.step_scale is not None:
                for loop, scale in enumerate(jax.nn.softplus(group.step_scales[...]), 1):
                    values[f"step_scale/layer_{layer}_loop_{loop}"] = scale
        terms = {name: ((value * weights).sum(), weights.sum()) for name, value in values.items()}
        return terms | output.side_terms(weights)


OBJECTIVES = {"ponder": Ponder}
