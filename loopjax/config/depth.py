"""The distribution that a training step's depth is drawn from."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from loopjax.errors import require
from loopjax.limits import MOST_LOOPS
from loopjax.settings import AtLeastOne, Loops, Settings, Unread

POISSON_REACH = 4
POISSON = ("poisson", "plain_poisson")
Kind = Literal[
    "fixed",
    "uniform",
    "jitter",
    "poisson",
    "plain_poisson",
    "progressive",
    "random_exit",
    "fixed_point",
]
# The kinds that read each key.
_READ_BY = {
    "min_loops": ("uniform",),
    "jitter": ("jitter",),
    "sigma": ("poisson",),
    "max_loops": POISSON,
    "tolerance": ("fixed_point",),
    "by_row": ("uniform", "jitter", *POISSON, "random_exit"),
}


@dataclasses.dataclass(frozen=True)
class DepthConfig(Settings):
    """The distribution of a training step's depth, around a depth R.

    Args:
        kind: The distribution. The guide to training gives each formula.
        extra: R is the model's depth, or the batch's own, plus this.
        min_loops: The least depth that `uniform` draws.
        jitter: The most that `jitter` adds.
        sigma: The deviation of the log of the rate of `poisson`.
        max_loops: A Poisson depth is clipped here, by default at 4R.
        gradient_loops: Gradients go through only this many of the last loops.
        ramp_steps: R rises from 1 over this many steps.
        by_row: Whether each row of a batch draws a depth of its own.
        tolerance: `fixed_point` ends its loop once no position's relative change is greater.
    """

    section = "depth"

    kind: Kind = "fixed"
    extra: Annotated[int, Field(ge=0, le=MOST_LOOPS)] = 0
    min_loops: Loops = 1
    jitter: Annotated[int, Field(ge=0, le=MOST_LOOPS)] = 0
    sigma: NonNegativeFloat = 0.5
    max_loops: Loops | None = None
    gradient_loops: AtLeastOne | None = None
    ramp_steps: NonNegativeInt = 0
    by_row: bool = False
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.01

    @property
    def is_unbounded(self) -> bool:
        return self.kind in POISSON

    def check(self) -> None:
        require(self.jitter or self.kind != "jitter", "depth.kind='jitter' needs depth.jitter.")

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        kind, extra, kept = (values[f"depth.{key}"] for key in ("kind", "extra", "gradient_loops"))
        for name, kinds in _READ_BY.items():
            if kind not in kinds:
                yield [f"depth.{name}"], f"unless depth.kind is {' or '.join(map(repr, kinds))}"
        if kind == "fixed_point":
            keys = ["depth.extra", "depth.gradient_loops", "depth.ramp_steps"]
            yield keys, "with depth.kind='fixed_point', which runs model.loops at the most"
        elif kind == "progressive":
            yield (
                ["depth.gradient_loops"],
                "with depth.kind='progressive', which itself chooses the loops that get gradients",
            )
        elif kind not in ("jitter", *POISSON) and not callable(values.get("model.cell")):
            loops = values.get("model.loops")
            if all(type(x) is int for x in (loops, extra, kept)) and kept > loops + extra:
                yield ["depth.gradient_loops"], f"when no step runs more than {loops + extra} loops"

    def deepest(self, loops: int) -> int:
        """The greatest depth that can be drawn for a model of `loops` loops."""
        if self.is_unbounded:
            return self.max_loops or POISSON_REACH * (loops + self.extra)
        return loops + self.extra + self.jitter
