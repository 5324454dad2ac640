"""How deep a request's tokens go: as a key by which requests are grouped, and as arrays."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from loopjax.generation.policy import asked_plan
from loopjax.halting.readouts import Exit, Readout, ReadoutLike, make_exit
from loopjax.model.readout_scores import own_exit
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan


class RowDepths(NamedTuple):
    """Each row's depth. The plan's arrays begin with [batch] too."""

    plan: Plan
    # Its place among the engine's readouts. A row with none has a threshold of NaN.
    readout: Int[Array, " batch"]
    threshold: Float[Array, " batch"]
    delay: Int[Array, " batch"]


class Depth(NamedTuple):
    loops: int
    schedule: tuple[float, ...] | None = None
    readout: Readout | None = None
    threshold: float = math.nan
    delay: int = 0

    @classmethod
    def checked(
        cls,
        model: LoopedTransformer,
        loops: int | None,
        schedule: Sequence[float] | None,
        readout: ReadoutLike | None,
        threshold: float | None,
        delay: int,
    ) -> "Depth":
        count = asked_plan(model, loops, schedule).max_loops
        steps = None if schedule is None else tuple(map(float, schedule))
        if exit := make_exit(readout, threshold, delay):
            model.check_readout(exit.readout)
        if exit := exit or own_exit(model.config):
            return cls(count, steps, exit.readout, np.asarray(exit.threshold).item(), int(delay))
        return cls(count, steps)

    @property
    def exit(self) -> Exit | None:
        if self.readout is None:
            return None
        return Exit(self.readout, np.float32(self.threshold), self.delay)

    def plan(self, max_loops: int) -> Plan:
        """All depths below `max_loops` share a program. That depth has one with no branch."""
        return _plan(self.loops, self.schedule, None if self.loops == max_loops else max_loops)

    def as_row(self, max_loops: int, readouts: Sequence[Readout]) -> RowDepths:
        place = readouts.index(self.readout) if self.readout else 0
        plan = _plan(self.loops, self.schedule, max_loops)
        return RowDepths(plan, place, self.threshold, self.delay)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _plan(loops: int, schedule: tuple[float, ...] | None, max_loops: int | None) -> Plan:
    """On the host, so that it serves on any mesh."""
    with jax.set_mesh(None):
        if schedule is None:
            return jax.device_get(Plan.fixed(loops, max_loops))
        return jax.device_get(Plan.from_schedule(schedule, max_loops))
