"""How a pass runs, as against the data that it runs on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from loopjax.halting.readouts import Exit
from loopjax.recurrence.loop import Edit, Observer
from loopjax.recurrence.plan import Plan

Batch = Mapping[str, Any]
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """The iterations that each position takes, from 1. In the others it keeps its state.

    Unlike an `Exit` this saves no work, but it has a gradient and takes any depths.
    """

    first: Int[Array, "batch 1"] | None = None
    last: Int[Array, "batch length"] | None = None
    # Whether a position that has ended serves its last keys and values, or makes new ones.
    keeps_keys: bool = dataclasses.field(default=False, metadata=_STATIC)

    def takes(self, iteration: Int[Array, ""]) -> Bool[Array, "batch #length"]:
        has_begun = True if self.first is None else iteration >= self.first
        goes_on = True if self.last is None else iteration <= self.last
        return has_begun & goes_on  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Training:
    """What a pass knows of the training step that it is part of."""

    # The share of the run's steps that are done.
    progress: Float[Array, ""]
    # Where each row stands in the step's whole batch, and how many rows that has.
    row_numbers: Int[Array, " batch"] | None = None
    batch_size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    # Whether each row is one run of text, which has no padding and whose segments are documents.
    running_text: bool = dataclasses.field(default=False, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RunSpec:
    plan: Plan
    # Which of the plan's iterations each token takes: given ahead, or decided on the way.
    depth: Span | Exit | None = None
    edit: Edit | None = None
    observe: Observer | None = None
    # The first loop's first state, and the rows that start afresh although it is given.
    state: PyTree = None
    restarts: Bool[Array, " batch"] | None = None
    # One for each row. They draw the first state, and whatever a block or cell draws.
    keys: PRNGKeyArray | None = None
    training: Training | None = None
    # The names of the values to keep from every iteration and layer.
    capture: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    # Under the last loop's cache, the tokens after these are read one at a time. By default a pass
    # with no cache reads all of them as a prompt.
    prompt_lengths: Int[Array, " batch"] | None = None
    # As in a `Context`.
    mask: Bool[Array, "batch length keys"] | None = None
    live: Bool[Array, "batch length"] | None = None
    continues: bool = dataclasses.field(default=False, metadata=_STATIC)
    causal_routing: bool = dataclasses.field(default=True, metadata=_STATIC)

    def but(self, **changes: Any) -> "RunSpec":
        return dataclasses.replace(self, **changes)


# An objective hands the model nothing but its batch. So there, and only there, the spec travels
# beside the data, under a name that no task's array has.
_ENTRY = "loopjax.spec"


def objective_batch(batch: Batch, spec: RunSpec) -> Batch:
    """What an objective is given. A task's own `keys` are data, and stay."""
    return {"keys": spec.keys, **batch, "plan": spec.plan, _ENTRY: spec}


def spec_of(batch: Batch, plan: Plan | None = None) -> RunSpec:
    """That which came with an objective's batch, or else a plain one."""
    plan = plan or batch.get("plan")
    return batch[_ENTRY].but(plan=plan) if _ENTRY in batch else RunSpec(plan)  # type: ignore[arg-type]
