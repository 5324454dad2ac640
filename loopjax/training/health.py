"""Reads each step's norms on the host: what is logged of them, and what went wrong first."""

import collections
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from loopjax.config.optimizer import SKIP_WINDOW
from loopjax.errors import counted
from loopjax.model.output import MOTION
from loopjax.training.objectives.terms import Term

# Terms of the step that are no metrics as they stand. The first has three squared norms for each
# trained parameter: of its gradient, of its update, and of itself.
SQUARES, SKIPS = "squared_norms", "skips"
# A loop has exploded if it multiplies the size of the state by more than this.
EXPLOSION = 10.0

Sums = dict[str, tuple[float, float]]

log = logging.getLogger("loopjax")


class Reading(NamedTuple):
    step: int
    sums: Sums
    squares: Float[np.ndarray, "3 parameters"]
    # The root mean square of the state after each loop that ran, by the loop's name.
    states: dict[str, float]
    is_skipped: bool
    skipped_steps: int


def group_of(parameter: str) -> str:
    """`groups.0.blocks.1.ffn.up.kernel` is in `loop.ffn`, and `head.kernel` in `head`."""
    parts = [part for part in parameter.split(".") if not part.isdecimal() and part != "blocks"]
    if parts[0] not in ("prelude", "groups", "coda") or len(parts) == 1:
        return parts[0]
    place = "loop" if parts[0] == "groups" else parts[0]
    return f"{place}.{'norms' if parts[1].endswith('norm') else parts[1]}"


class Health:
    def __init__(self, sizes: Mapping[str, int], most_skips: int) -> None:
        """`sizes` has each trained parameter, in the order of the step's norms."""
        self.names, self._sizes = list(sizes), np.array(list(sizes.values()))
        self._groups, self._members = np.unique(list(map(group_of, sizes)), return_inverse=True)
        self._most_skips, self._recent_skips = most_skips, 0
        self.readings = collections.deque[Reading](maxlen=SKIP_WINDOW)
        # How many steps were skipped in all, and the last that was not.
        self.skipped_steps = self.last_change = 0

    def read(self, step: int, terms: Mapping[str, Term]) -> Sums:
        """The step's metrics, without any that is not finite."""
        own = dict(terms)
        squares = np.asarray(own.pop(SQUARES).total, np.float64)
        is_skipped, self._recent_skips, self.skipped_steps = map(int, own.pop(SKIPS).total)
        motion = _by_loop(own.pop(MOTION)) if MOTION in own else {}
        sums = {name: (float(total), float(weight)) for name, (total, weight) in own.items()}
        for kind, row in zip(("gradient_norm", "update_norm"), squares, strict=False):
            norms = np.sqrt(np.bincount(self._members, row)).tolist()
            sums |= {f"{kind}/{name}": (x, 1) for name, x in zip(self._groups, norms, strict=True)}
        for loop, (size, change) in motion.items():
            sums |= {f"state_norm/{loop}": (size, 1), f"state_update/{loop}": (change, 1)}
        states = {loop: size for loop, (size, _) in motion.items()}
        reading = Reading(step, sums, squares, states, bool(is_skipped), self.skipped_steps)
        self.readings.append(reading)
        if not is_skipped:
            self.last_change = step
        elif not self.fault():
            log.info(f"Skipping step {step}, as {_symptom(reading)}.")
        return _finite(sums)

    def fault(self) -> str | None:
        """Why the run cannot go on, if it cannot."""
        last = self.readings[-1]
        if not math.isfinite(last.sums["parameter_norm"][0]):
            return f"parameter_norm is not finite at step {last.step}{self.causes(last)}"
        if not last.is_skipped or self._recent_skips <= self._most_skips:
            return None
        first = next(each for each in self.readings if each.is_skipped)
        return (
            f"{_symptom(first)} at step {first.step}{self.causes(first)}, and "
            f"{counted(self._recent_skips, 'step')} had to be skipped by step {last.step}"
        )

    def causes(self, reading: Reading) -> str:
        """The first loop and the parameter that went wrong in that step, as a parenthesis."""
        found = filter(None, [_first_loop(reading.states), self._parameter(reading)])
        return f" ({'; '.join(found)})"

    def rows_since(self, step: int) -> list[tuple[int, dict[str, float]]]:
        """A row of metrics for each recent step after that one."""
        later = (each for each in self.readings if each.step > step)
        return [
            (
                x.step,
                _means(x.sums) | ({"skipped_steps": x.skipped_steps} if x.skipped_steps else {}),
            )
            for x in later
        ]

    def _parameter(self, reading: Reading) -> str:
        gradients, _, weights = reading.squares
        for squares, what in ((weights, "weights"), (gradients, "gradient")):
            if 0 < len(broken := np.flatnonzero(~np.isfinite(squares))) < len(squares):
                others = f" and of {len(broken) - 1} more" * (len(broken) > 1)
                return f"not finite: the {what} of {self.names[broken[0]]}{others}"
        if np.isfinite(gradients).all() and reading.is_skipped:
            return f"the greatest gradient is that of {self.names[gradients.argmax()]}"
        # A state that overflows spoils every gradient, so only the weights can tell.
        before, now = (np.sqrt(x.squares[2] / self._sizes) for x in (self.readings[0], reading))
        with np.errstate(invalid="ignore"):  # Weights that were already infinite have not grown.
            has_grown = (growth := now - before).max() > 0
        name = self.names[(growth if has_grown else now).argmax()]
        return f"the weights that {'grew most' if has_grown else 'are largest'} are {name}"


def _by_loop(term: Term) -> dict[str, Sequence[float]]:
    """The root mean squares of the state and of its change, in each loop that ran."""
    totals, weights = np.asarray(term.total, np.float64), np.asarray(term.weight)
    found = {}
    for group, loop in np.argwhere(np.broadcast_to(weights, totals.shape[:2]) > 0):
        name = f"group_{group}_" * (len(totals) > 1) + f"loop_{loop + 1}"
        with np.errstate(invalid="ignore"):  # A bad batch may have weights that are not finite.
            found[name] = np.sqrt(totals[group, loop] / weights[loop]).tolist()
    return found


def _first_loop(states: Mapping[str, float]) -> str | None:
    before = None
    for name, size in states.items():
        loop = name.replace("_", " ")
        if not math.isfinite(size):
            return f"the state is first not finite after {loop}"
        if before and size > EXPLOSION * before:
            return f"the state first explodes in {loop}, from {before:.3g} to {size:.3g}"
        before = size
    return None


def _symptom(reading: Reading) -> str:
    for name in ("loss", "gradient_norm"):
        if not math.isfinite(value := reading.sums[name][0]):
            return f"{name} is not finite ({value})"
    return f"gradient_norm is far above the recent ones ({reading.sums['gradient_norm'][0]:.3g})"


def _finite(sums: Sums) -> Sums:
    return {name: pair for name, pair in sums.items() if math.isfinite(pair[0])}


def _means(sums: Sums) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in _finite(sums).items() if weight}
