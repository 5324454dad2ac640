"""The greatest sizes that are accepted, far above real use. See docs/reference/limits.md."""

from numbers import Integral
from typing import Any

from loopjax.errors import require

MOST_LOOPS = 2**16
MOST_BLOCKS = 2**10
MOST_ROWS = 2**20
MOST_POSITIONS = 2**24
MOST_SIDE = 2**10 + 1

# By the name of an argument. A config key's limit is declared on its field.
LIMITS = {
    "loops": MOST_LOOPS,
    "batch_size": MOST_ROWS,
    "max_batch_size": MOST_ROWS,
    "lookahead": 2**10,
}


def require_counts(least: int, **values: Any) -> None:
    for name, value in values.items():
        require(
            isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least,
            f"{name} must be a whole number from {least}, not {value!r}.",
        )
        if most := LIMITS.get(name):
            require(value <= most, f"{name}={value} is past the limit of {most:,}. Lower it.")
