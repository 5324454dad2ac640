"""How much of a program runs on average, where that is decided only as it runs."""

from collections.abc import Sequence
from typing import NamedTuple

from loopjax.recurrence.counted import WITHOUT_GRADIENT
from loopjax.recurrence.loop import SCOPE


class Expected(NamedTuple):
    # How often an iteration takes each of the loop's branches.
    shares: Sequence[float] = ()
    # The mean depth, and the mean number of iterations that keep their gradient.
    loops: float = 1
    gradient_loops: float = 1

    def branch_weights(self, branches: int) -> Sequence[float]:
        """A conditional with another number of branches than the loop's takes each as often."""
        return self.shares if len(self.shares) == branches else [1 / branches] * branches

    def trips(self, name: str) -> float:
        """Of a while-loop with no constant bound, by JAX's name for it. Others count once."""
        if SCOPE not in name or "while/" in name.rpartition(SCOPE)[2]:
            return 1
        if WITHOUT_GRADIENT in name:
            return self.loops - self.gradient_loops
        # A loop that no gradient is taken of, such as a teacher's, runs in one piece.
        return self.gradient_loops if "jvp(" in name else self.loops


# For a program whose loops draw no depth.
UNDRAWN = Expected()
