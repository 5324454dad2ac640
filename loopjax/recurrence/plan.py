"""What each iteration of a loop does, held in arrays so that a new depth compiles nothing."""

import dataclasses
import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from loopjax.errors import require
from loopjax.limits import require_counts

Count = int | Int[Array, ""]


class Tally(NamedTuple):
    """Sums over the fixed points that a gradient went through."""

    solves: Float[Array, ""]
    # Those that converged both ways.
    converged: Float[Array, ""]
    forward_iterations: Float[Array, ""]
    backward_iterations: Float[Array, ""]


class Backward(NamedTuple):
    """The trainer's word that it takes one gradient of a loop, and no other derivative."""

    # The most iterations that `keeps_gradient` may mark, if that is fewer than the plan has.
    most_loops: int | None = None
    # Whether a fixed depth is compiled iteration by iteration, which spares copying activations.
    unrolled: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """Arrays over iterations. Only their length, the greatest depth, is static.

    Active iterations come first. `None` stands for all true and compiles to no branch.

    Args:
        time: When each iteration starts, from 0 to 1.
        step_size: How far each goes.
        active: Which iterations run.
        keeps_gradient: Which of them gradients flow through.
        tolerance: If set, the loop ends once no position's relative change is greater.
        tally: Zeros, whose gradient tells the trainer how such a loop went.
        backward: Set by the trainer, so that the loop keeps only what its gradient needs.
    """

    time: Float[Array, " iterations"]
    step_size: Float[Array, " iterations"]
    active: Bool[Array, " iterations"] | None = None
    keeps_gradient: Bool[Array, " iterations"] | None = None
    tolerance: Float[Array, ""] | None = None
    tally: Tally | None = None
    backward: Backward | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def seeks_fixed_point(self) -> bool:
        return self.tolerance is not None

    @property
    def max_loops(self) -> int:
        return self.time.shape[0]

    @property
    def loops(self) -> Int[Array, ""]:
        return jnp.asarray(self.max_loops) if self.active is None else self.active.sum()

    def trained_as(self, other: "Plan") -> "Plan":
        # For a second pass of the step that `other` is the plan of.
        return dataclasses.replace(self, backward=other.backward)

    @classmethod
    def fixed(
        cls, loops: Count, max_loops: int | None = None, gradient_loops: Count | None = None
    ) -> "Plan":
        """`loops` equal steps, of which the last `gradient_loops` (default: all) get gradient.

        With `max_loops`, both counts may be traced, and all depths up to it share one program.
        """
        if not isinstance(loops, jax.core.Tracer):
            whole = np.issubdtype(np.asarray(loops).dtype, np.integer)
            require(whole and loops >= 1, f"loops must be a whole number from 1, not {loops!r}.")
            require(
                max_loops is None or loops <= max_loops,
                f"{loops} loops do not fit a plan of at most {max_loops}.",
            )
        require(
            max_loops is not None or isinstance(loops, Integral),
            "A depth held in an array needs max_loops, the greatest value that it can take.",
        )
        require_counts(1, loops=int(max_loops or loops))
        index = jnp.arange(max_loops or int(loops))
        return cls(
            time=index / loops,
            step_size=jnp.ones(index.shape) / loops,
            active=None if max_loops is None else index < loops,
            keeps_gradient=None if gradient_loops is None else index >= loops - gradient_loops,
        )

    @classmethod
    def until_converged(cls, max_loops: int, tolerance: float | Float[Array, ""]) -> "Plan":
        """Runs until no position's relative change exceeds `tolerance`, or for `max_loops`.

        The gradient is that of the fixed point, and its memory does not grow with the iterations.
        It is NaN if the state converged and the backward pass, under the same limits, did not.
        """
        require(
            isinstance(tolerance, jax.Array) or (isinstance(tolerance, Real) and 0 < tolerance < 1),
            f"tolerance is a relative change between 0 and 1, such as 0.001, not {tolerance!r}.",
        )
        return dataclasses.replace(cls.fixed(max_loops), tolerance=jnp.float32(tolerance))

    @classmethod
    def from_schedule(cls, schedule: Sequence[float], max_loops: int | None = None) -> "Plan":
        """One iteration for each step size. The sizes must be positive and sum to 1."""
        steps = np.asarray(schedule, np.float64)
        require(
            steps.ndim == 1 and steps.size and (steps > 0).all(),
            f"A schedule is a list of positive step sizes, not {steps.tolist()}.",
        )
        require(
            abs(steps.sum() - 1) < 1e-5,
            f"The schedule {steps.tolist()} sums to {steps.sum():.6g}; it must sum to 1.",
        )
        plan = cls.fixed(steps.size, max_loops)
        steps = np.pad(steps, (0, plan.max_loops - steps.size))
        return dataclasses.replace(
            plan,
            time=jnp.asarray(steps.cumsum() - steps, jnp.float32),
            step_size=jnp.asarray(steps, jnp.float32),
        )


def resolve_plan(
    trained: int, loops: Any, schedule: Sequence[float] | None, spare: bool = False
) -> tuple[Plan, int]:
    """The plan and the depth that a call asks for, by default the `trained` one.

    With `spare` iterations, which are skipped, several depths share one compiled program.
    """
    if schedule is None:
        depth = trained if loops is None else loops
        make = functools.partial(Plan.fixed, depth)
    else:
        depth, make = np.size(schedule), functools.partial(Plan.from_schedule, schedule)
        require(
            loops is None or np.ravel(loops).tolist() == [depth],
            f"loops={loops} disagrees with the length of the schedule. Give one of them.",
        )
    exact = make()
    return make(max(trained, 2 ** int(depth - 1).bit_length())) if spare else exact, depth
