"""What a pass through a network gives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from loopjax.layers.scope import AUXILIARY_LOSS, COUNT, GATE_LOGIT, Records
from loopjax.recurrence.fixed_point import Convergence
from loopjax.recurrence.loop import Outcome
from loopjax.registry import registered

# The names of the terms that hold side values, and changes to buffers, start with these.
SIDE, CHANGE = "cell/", "change/"
OUTER_LOSSES = f"{SIDE}prelude/{AUXILIARY_LOSS}", f"{SIDE}coda/{AUXILIARY_LOSS}"
SIDE_LOSSES = SIDE + AUXILIARY_LOSS, *OUTER_LOSSES
# The side value, and the term, with the mean squares of the state and of its change in each loop.
MOTION = "state_motion"
# A side value that is a vector of up to this many numbers has each of them logged.
MOST_LOGGED = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    # None until `with_logits`, as is whatever else a pass has not made.
    logits: Float[Array, "batch *positions classes"]
    state: PyTree
    observed: PyTree = None
    edited: PyTree = None
    # What the head reads: the state after the coda and the final norm.
    features: Float[Array, "batch length width"] = None  # type: ignore[assignment]
    cache: Any = None
    exit_loops: Int[Array, "groups batch length"] | None = None
    # How many iterations were recorded: all that ran, or else the one at the fixed point.
    loops: Int[Array, ""] | int = 1
    convergence: Convergence | None = None
    # Side values begin [groups, loops] here, and the others [loops].
    in_loops: Records = dataclasses.field(default_factory=Records)
    # Those of the prelude and the coda, whose names start with `prelude/` and `coda/`.
    outside: Records = dataclasses.field(default_factory=Records)

    @classmethod
    def of(cls, outcome: Outcome, **fields: Any) -> "Output":
        return cls(None, **outcome._asdict(), **fields)  # type: ignore[arg-type]

    @property
    def side(self) -> dict[str, Array]:
        """What was reported. A value from the loop is [groups, ..., loops]."""
        looped = self.in_loops.by_position | self.in_loops.whole
        looped = {name: jnp.moveaxis(x, 1, -1) for name, x in looped.items() if name != MOTION}
        return looped | self.outside.by_position | self.outside.whole

    @property
    def captured(self) -> dict[str, Array]:
        """Each begins [loops, layers], or outside the loop [layers]."""
        return self.in_loops.captured | self.outside.captured

    @property
    def gate_logits(self) -> Float[Array, "groups batch length loops"] | None:
        logits = self.in_loops.by_position.get(GATE_LOGIT)
        return None if logits is None else jnp.moveaxis(logits, 1, -1)

    def __getattr__(self, name: str) -> Any:
        """A family may add a summary of its side values."""
        if name.startswith("_") or name not in (summaries := registered("cell", "SUMMARIES")):
            raise AttributeError(f"A call's result has no '{name}'.")
        return summaries[name](self)

    def side_terms(self, weights: Float[Array, "batch length"]) -> dict[str, tuple[Array, Array]]:
        """For an objective to return: each side value's mean, and the changes to buffers."""

        def mean(x: Array) -> Array:
            return x.sum(1).mean(0) / self.loops

        by_position = {name: mean(x) for name, x in self.in_loops.by_position.items()}
        by_position.pop(GATE_LOGIT, None)
        by_position |= self.outside.by_position
        whole = {name: mean(x) for name, x in self.in_loops.whole.items() if name != MOTION}
        whole |= self.outside.whole
        for name, x in whole.items():
            by_position[name] = x.mean()
            if x.ndim == 1 and x.size <= MOST_LOGGED:
                by_position |= {f"{name}/{index}": entry for index, entry in enumerate(x)}
        terms = {
            SIDE + name: ((x * weights).sum(), weights.sum()) for name, x in by_position.items()
        }
        for name in [name for name in terms if name + COUNT in terms]:
            terms[name] = terms[name][0], terms.pop(name + COUNT)[0]
        changes = jax.tree.map(lambda x: x.sum(0), self.in_loops.changes) | self.outside.changes
        for name, change in changes.items():
            terms[CHANGE + name] = change.total / jnp.maximum(change.times, 1), jnp.ones(())
        if (motion := self.in_loops.whole.get(MOTION)) is not None:
            by_row = jnp.atleast_1d(weights.sum(range(1, weights.ndim)))
            has_run = jnp.arange(motion.shape[1]) < self.loops
            terms[MOTION] = (motion * by_row[:, None]).sum(2), has_run * by_row.sum()
        return terms

    def up_to(self, loops: int | None) -> "Output":
        """Without the records of a plan's spare iterations."""
        records = self.in_loops
        side = records.by_position, records.whole
        by_position, whole = jax.tree.map(lambda x: x[:, :loops], side)
        captured = jax.tree.map(lambda x: x[:loops], records.captured)
        return dataclasses.replace(
            self, in_loops=Records(by_position, whole, captured, records.changes)
        )
