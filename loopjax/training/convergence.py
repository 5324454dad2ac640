"""What training to a fixed point logs, and when it stops because its gradients are wrong."""

import collections

from loopjax.errors import require
from loopjax.recurrence.plan import Tally
from loopjax.training.objectives.terms import Term

# A few steps may miss. A run stops once most of this many have.
STEPS_WATCHED = 20


def tally_terms(tally: Tally) -> dict[str, Term]:
    return {
        "loops": Term(tally.forward_iterations, tally.solves),
        "gradient_loops": Term(tally.backward_iterations, tally.solves),
        "converged": Term(tally.converged, tally.solves),
    }


class RecentSteps:
    def __init__(self, run_steps: int) -> None:
        self._watched = min(run_steps, STEPS_WATCHED)
        self._missed = collections.deque[float](maxlen=self._watched)

    def add(self, converged: Term) -> None:
        require(
            converged.weight,
            "depth.kind='fixed_point' has no effect, because the loop that computes the loss "
            "was not given batch['plan']. Pass that plan on to loopjax.loop, or choose "
            "another kind.",
        )
        self._missed.append(1 - float(converged.total / converged.weight))

    def fault(self) -> str | None:
        missed, count = sum(self._missed), len(self._missed)
        if 2 * missed <= self._watched:
            return None
        return f"{missed:.0f} of the last {count} steps did not converge"
