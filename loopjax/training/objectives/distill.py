"""Distillation from a frozen teacher, or from the model's own deeper run."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from loopjax.errors import UserError, require
from loopjax.layers.linear import Hidden
from loopjax.model.chunks import in_chunks
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.network import Batch, Network, as_teacher
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan
from loopjax.settings import Loops, Settings, Share, Unread
from loopjax.training.objectives.terms import Terms, run


@dataclasses.dataclass(frozen=True)
class Distill(Settings):
    """The KL divergence from a teacher's prediction, and the cross-entropy.

    It logs them as `loss_teacher` and `loss_targets`.

    Args:
        alpha: The weight of the divergence. The rest is on the cross-entropy.
        temperature: It softens both predictions, and the divergence is multiplied by its square.
        teacher_loops: The teacher's depth, by default its trained one, or a batch's `loops`.
            Without `train.teacher`, the model's own run at this depth is the teacher.
    """

    section = "objective"

    alpha: Share = 0.5
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    teacher_loops: Loops | None = None

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if values["objective.alpha"] == 0:
            yield ["objective.temperature"], "with objective.alpha=0"

    def __call__(
        self, model: Network, batch: Batch, key: PRNGKeyArray, teacher: Network | None = None
    ) -> Terms:
        require(
            teacher is not None or self.teacher_loops,
            "objective.kind='distill' needs a model in train.teacher, or else "
            "objective.teacher_loops, the depth at which the model teaches itself.",
        )
        frozen = as_teacher(jax.lax.stop_gradient(model if teacher is None else teacher))
        if not (isinstance(model, LoopedTransformer) and isinstance(frozen, LoopedTransformer)):
            raise UserError(
                "objective.kind='distill' needs loopjax's own transformer, as both the student "
                "and the teacher."
            )
        require(
            frozen.config.classes == model.config.classes,
            f"The teacher predicts {frozen.config.classes:,} tokens and the model "
            f"{model.config.classes:,}. Distillation needs the same vocabulary.",
        )
        require(
            frozen.config.vocab_size >= model.config.vocab_size,
            f"The teacher reads {frozen.config.vocab_size:,} ids and the model "
            f"{model.config.vocab_size:,}. Distillation needs the same vocabulary.",
        )
        require(
            frozen.config.identifiers in (0, 1, model.config.identifiers),
            f"The teacher has {frozen.config.identifiers:,} identifiers and the model "
            f"{model.config.identifiers:,}. Give both the same task and data.",
        )
        if self.teacher_loops is None and "loops" in batch:  # The task sets the trained depth.
            plan = Plan.fixed(batch["loops"], model.loops)
        else:
            plan = Plan.fixed(self.teacher_loops or frozen.loops)
        frozen.check(batch, plan.max_loops)
        taught = frozen.features(frozen.run(batch, plan).state, batch)
        output, weights = run(model, batch, batch["plan"]), batch["weights"]
        student, teacher = model.for_chunks(), frozen.for_chunks()

        def losses(
            own: Hidden, taught: Hidden, targets: Int[Array, "batch chunk *outputs"]
        ) -> dict[str, Float[Array, "batch chunk"]]:
            logits = student.logits(own)
            ours, theirs = (
                jax.nn.log_softmax(each / self.temperature)
                for each in (logits, teacher.logits(taught))
            )
            # Hinton et al.'s factor keeps the gradient's size as the temperature changes.
            divergence = self.temperature**2 * jnp.exp(theirs) * (theirs - ours)
            each = {"loss_targets": cross_entropy(logits, targets), "loss_teacher": divergence}
            return {name: x.reshape(*x.shape[:2], -1).sum(-1) for name, x in each.items()}

        features, classes = model.features(output.state, batch), model.config.classes
        values = in_chunks(losses, classes, features, taught, batch["targets"])
        sums = {name: (value * weights).sum() for name, value in values.items()}
        sums["loss"] = (1 - self.alpha) * sums["loss_targets"] + self.alpha * sums["loss_teacher"]
        return {name: (x, weights.sum()) for name, x in sums.items()} | output.side_terms(weights)
