"""A released path. The code is in `loopjax.recurrence.loop`."""

from loopjax.recurrence.loop import (
    At,
    Edit,
    Observer,
    Outcome,
    Step,
    Tick,
    branch_choices,
    first_carry,
    loop,
    ticks_of,
)

__all__ = [
    "At",
    "Edit",
    "Observer",
    "Outcome",
    "Step",
    "Tick",
    "branch_choices",
    "first_carry",
    "loop",
    "ticks_of",
]
