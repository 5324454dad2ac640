"""Objectives: `(model, batch, key) -> {name: (sum, weight)}`, with the trained one named `loss`.

Returning sums rather than means keeps gradients exact over micro-batches and devices. The trainer
adds two entries to the batch: `plan`, this step's depth, and `keys`, one for each example. `key`
is the same for all examples.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.model.output import CHANGE, SIDE_LOSSES, Output
from loopjax.model.spec import spec_of
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import Observer
from loopjax.recurrence.plan import Plan

Scalar = Float[Array, ""]
Terms = Mapping[str, tuple[Scalar, Scalar]]
Objective = Callable[[Network, Batch, PRNGKeyArray], Terms]


def run(model: Network, batch: Batch, plan: Plan, observe: Observer | None = None) -> Output:
    """A pass as the trainer has set it up, with its side values and without its logits."""
    return model.forward(batch, spec_of(batch, plan).but(observe=observe))


def with_side_losses(terms: Terms) -> Terms:
    """Adds the losses that blocks and cells report to the one that is trained."""
    total, weight = terms["loss"]
    for name in SIDE_LOSSES:
        if name in terms:
            total += terms[name][0]
    return {**terms, "loss": (total, weight)}


def require_side_terms(model: Network, batch: Batch, terms: Terms) -> None:
    """A user's objective could leave out a reported loss, or the change to a buffer."""
    if not (
        isinstance(model, LoopedTransformer) and (model.config.own_code or model.config.routes)
    ):
        return
    every = jax.eval_shape(lambda: run(model, batch, batch["plan"]).side_terms(jnp.ones(())))
    needed = {name for name in every if name in SIDE_LOSSES or name.startswith(CHANGE)}
    require(
        needed <= terms.keys(),
        "The cell or a block reports a loss or changes a buffer, which this objective leaves out. "
        "Run the model with output = model.output(batch, plan, None, None), and return the entries "
        "of output.side_terms(batch['weights']) with your own.",
    )
