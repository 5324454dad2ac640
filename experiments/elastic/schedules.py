"""Schedules as whole numbers of the trained step, and how often each sampler draws them."""

import itertools
import math
from collections.abc import Iterator

Schedule = tuple[int, ...]


def every_schedule(loops: int, budget: int) -> Iterator[Schedule]:
    for cuts in itertools.combinations(range(1, loops), budget - 1):
        yield tuple(end - start for start, end in itertools.pairwise((0, *cuts, loops)))


def label(schedule: Schedule) -> str:
    return "+".join(map(str, schedule))  # a spreadsheet would read dashes or slashes as a date


def from_label(text: str) -> Schedule:
    return tuple(map(int, text.split("+")))


def is_coarse_first(schedule: Schedule) -> bool:
    """No step is larger than the one before, and they are not all equal."""
    return len(set(schedule)) > 1 and list(schedule) == sorted(schedule, reverse=True)


def front_loading(schedule: Schedule) -> float:
    """The mean time at which a step hands over to the next: 0.5 for equal steps."""
    return sum(itertools.accumulate(schedule[:-1])) / (len(schedule) - 1) / sum(schedule)


def sequential_chance(schedule: Schedule) -> float:
    """Its share of the sequential sampler's draws of this length."""
    choices = (sum(schedule[i:]) - len(schedule[i + 1 :]) for i in range(len(schedule) - 1))
    return 1 / math.prod(choices)
