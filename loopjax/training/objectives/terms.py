"""Objectives: `(model, batch, key) -> {name: (sum, weight)}`, with the trained one named `loss`.

Returning sums rather than means keeps gradients exact over micro-batches and devices. The trainer
adds two entries to the batch: `plan`, this step's depth, and `keys`, one for each example. `key`
is the same for all examples.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import require
from loopjax.model.network import Batch, Network
from loopjax.model.output import CHANGE, SIDE_LOSSES, Output
from loopjax.model.spec import spec_of
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import Observer
from loopjax.recurrence.plan import Plan

Scalar = Float[Array, ""]
Terms = Mapping[str, tuple[Scalar, Scalar]]
# It also takes `teacher` if the run has one, and `carry` if it is a `Carries`.
Objective = Callable[..., Any]


class Term(NamedTuple):
    total: Scalar
    weight: Scalar

    @property
    def divisor(self) -> Scalar:
        return jnp.where(self.weight > 0, self.weight, 1)


@runtime_checkable
class Carries(Protocol):
    """An objective that hands values on from step to step, and returns `(terms, carry)`."""

    def initial_carry(self, model: Network, batch: Batch) -> PyTree: ...


@runtime_checkable
class SetsDepth(Protocol):
    """One whose steps run another depth than the model's."""

    loops_per_step: int


@runtime_checkable
class DrawsRowDepths(Protocol):
    """One that may give rows depths of their own, by which micro-batches are then made up."""

    def loops_by_row(
        self, model: Network, batch: Batch, key: PRNGKeyArray
    ) -> Int[Array, " batch"] | None: ...


@runtime_checkable
class HasReference(Protocol):
    """One whose `teacher` is the model that the run began with, unless train.teacher names one."""

    @property
    def needs_reference(self) -> bool: ...


def needs_reference(objective: Objective) -> bool:
    return isinstance(objective, HasReference) and objective.needs_reference


def depth_of_step(objective: Objective, model: Network) -> int:
    return objective.loops_per_step if isinstance(objective, SetsDepth) else model.loops


def first_carry(objective: Objective, model: Network, batch: Batch) -> PyTree:
    return objective.initial_carry(model, batch) if isinstance(objective, Carries) else None


def call_objective(
    objective: Objective,
    model: Network,
    batch: Batch,
    key: PRNGKeyArray,
    carry: PyTree,
    teacher: Network | None,
) -> tuple[dict[str, Term], PyTree]:
    """Its terms, and its next carry."""
    extras = {} if teacher is None else {"teacher": teacher}
    if isinstance(objective, Carries):
        returned = objective(model, batch, key, carry=carry, **extras)
        require(
            isinstance(returned, tuple) and len(returned) == 2,
            "An objective with initial_carry must return (terms, carry).",
        )
        before, (terms, carry) = shapes_of(carry), returned
        require(
            shapes_of(carry) == before,
            f"An objective must return a carry like the one it got, {before}, not "
            f"{shapes_of(carry)}.",
        )
    else:
        terms = objective(model, batch, key, **extras)
    require(
        isinstance(terms, dict)
        and "loss" in terms
        and all(isinstance(term, tuple) and len(term) == 2 for term in terms.values()),
        "An objective must return {'loss': (sum, weight), ...}.",
    )
    return {name: Term(*map(jnp.float32, term)) for name, term in terms.items()}, carry


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(jnp.shape(x))}", tree)


def run(model: Network, batch: Batch, plan: Plan, observe: Observer | None = None) -> Output:
    """A pass as the trainer has set it up, with its side values and without its logits."""
    return model.forward(batch, spec_of(batch, plan).but(observe=observe))


def with_side_losses(terms: dict[str, Term]) -> dict[str, Term]:
    """Adds the losses that blocks and cells report to the one that is trained."""
    total, weight = terms["loss"]
    for name in SIDE_LOSSES:
        if name in terms:
            total += terms[name].total
    return {**terms, "loss": Term(total, weight)}


def require_side_terms(model: Network, batch: Batch, terms: Terms) -> None:
    """A user's objective could leave out a reported loss, or the change to a buffer."""
    if not (
        isinstance(model, LoopedTransformer) and (model.config.keeps_records or model.config.routes)
    ):
        return
    every = jax.eval_shape(lambda: run(model, batch, batch["plan"]).side_terms(jnp.ones(())))
    needed = {name for name in every if name in SIDE_LOSSES or name.startswith(CHANGE)}
    require(
        needed <= terms.keys(),
        "The cell or a block reports a loss or changes a buffer, which this objective leaves out. "
        "Run the model with output = model.output(batch, batch['plan']), and return the entries "
        "of output.side_terms(batch['weights']) with your own.",
    )
