"""Objectives: `(model, batch, key) -> {name: (sum, weight)}`, with the trained one named `loss`.

Returning sums rather than means keeps gradients exact over micro-batches and devices. The trainer
adds two entries to the batch: `plan`, this step's depth, and `keys`, one for each example. `key`
is the same for all examples.
"""

from collections.abc import Callable, Mapping

from jaxtyping import Array, Float, PRNGKeyArray

from loopjax.errors import require
from loopjax.model.cost import profile
from loopjax.model.iteration import AUXILIARY_LOSS
from loopjax.model.network import Batch, Network, Output
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import Observer
from loopjax.recurrence.plan import Plan

Scalar = Float[Array, ""]
Terms = Mapping[str, tuple[Scalar, Scalar]]
Objective = Callable[[Network, Batch, PRNGKeyArray], Terms]


def run(model: Network, batch: Batch, plan: Plan, observe: Observer | None = None) -> Output:
    """A pass with its side values. Its logits are not to be used, and so are never made."""
    if type(model).run is LoopedTransformer.run:
        return model.output(batch, plan, None, observe)
    return Output(None, *model.run(batch, plan, observe=observe))  # type: ignore[arg-type]


def with_auxiliary_loss(model: Network, batch: Batch, terms: Terms) -> Terms:
    """Adds the cell's own loss to the one that is trained."""
    name = f"cell/{AUXILIARY_LOSS}"
    if name in terms:
        return {**terms, "loss": (terms["loss"][0] + terms[name][0], terms["loss"][1])}
    if isinstance(model, LoopedTransformer) and (model.config.own_code or model.config.routes):
        require(
            AUXILIARY_LOSS not in profile(model.config, batch["inputs"].shape[1]).side,
            "The cell reports a loss, which this objective leaves out. Run the model with "
            "output = model.output(batch, plan, None, None), and return the entries of "
            "output.side_terms(batch['weights']) with your own.",
        )
    return terms
