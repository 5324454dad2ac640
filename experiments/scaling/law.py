"""The iso-depth law of arXiv 2604.21106, fitted to runs, with intervals from a bootstrap.

    loss = E + A (N_once + r^phi N_loop)^-alpha + B D^-beta

N_once and N_loop count the blocks' weights outside and inside the loop, r the loops and D the
tokens. With phi = 1, a further loop is worth as much as new weights. With 0, it is worth none.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

Values = Float[np.ndarray, " runs"]
# A run that misses by more than this share of its loss counts as an outlier, and so for less.
OUTLIER = 0.01
DRAWS = 200
# E, A, alpha and phi, which are what differs between trunks.
MODEL_NUMBERS = 4
# Of E, A, alpha, phi, B and beta. The first, second and fifth are in nats.
LOWEST, HIGHEST = (0, 0, 0.01, -1, 0, 0.01), (np.inf, np.inf, 3, 2, np.inf, 3)


class Sizes(NamedTuple):
    once: Values
    looped: Values
    loops: Values
    tokens: Values


class Law(NamedTuple):
    """A and B are in the units of a typical run, which keeps them apart from the exponents."""

    floor: float
    size_term: float
    alpha: float
    phi: float
    data_term: float
    beta: float
    typical_size: float
    typical_tokens: float

    def __call__(self, sizes: Sizes) -> Values:
        effective = (sizes.once + sizes.loops**self.phi * sizes.looped) / self.typical_size
        data = sizes.tokens / self.typical_tokens
        return (
            self.floor + self.size_term * effective**-self.alpha + self.data_term * data**-self.beta
        )


def why_no_fit(sizes: Sizes) -> str | None:
    counts = {"widths": sizes.looped, "numbers of loops": sizes.loops, "lengths": sizes.tokens}
    for (name, values), least in zip(counts.items(), (3, 2, 3), strict=True):
        if (count := len(np.unique(values))) < least:
            return f"a fit needs at least {least} {name}, and there are {count}"
    return None if len(sizes.loops) >= 2 * len(LOWEST) else "a fit needs at least 12 runs"


def fit(sizes: Sizes, losses: Values, start: Law | None = None) -> Law:
    """By the errors of the losses' logarithms. With no `start`, it tries several."""
    typical = [np.exp(np.log(x).mean()) for x in (sizes.once + sizes.looped, sizes.tokens)]

    def errors(numbers: np.ndarray) -> Values:
        return np.log(Law(*numbers, *typical)(sizes) / losses)

    least = losses.min()
    starts = [
        (share * least, (1 - share) * least / 2, exponent, 0.5, (1 - share) * least / 2, exponent)
        for share, exponent in itertools.product((0.3, 0.8), (0.2, 0.7))
    ]
    fits = (
        least_squares(errors, first, bounds=(LOWEST, HIGHEST), loss="huber", f_scale=OUTLIER)
        for first in ([start[: len(LOWEST)]] if start else starts)
    )
    return Law(*min(fits, key=lambda found: found.cost).x, *typical)


def bootstrap(law: Law, sizes: Sizes, losses: Values, trunks: np.ndarray) -> list[Law]:
    """Fits to the same grid, with errors drawn again.

    The cooldowns of one trunk share its luck, so each trunk takes all the errors of a drawn one.
    """
    rng, fitted = np.random.default_rng(0), law(sizes)
    members = [np.flatnonzero(trunks == trunk) for trunk in np.unique(trunks)]
    # A fit has smaller errors than the truth has, by the numbers that it was free to choose.
    freedom = max(1, len(members) - MODEL_NUMBERS)
    errors = np.log(losses / fitted) * np.sqrt(len(members) / freedom)
    laws = []
    for _ in range(DRAWS):
        drawn = np.empty(len(losses))
        for own in members:
            other = members[rng.integers(len(members))]
            drawn[own] = rng.choice([-1, 1]) * np.resize(errors[other], len(own))
        # With few trunks, the size of the errors is itself uncertain.
        drawn *= np.sqrt(freedom / rng.chisquare(freedom))
        laws.append(fit(sizes, fitted * np.exp(drawn), law))
    return laws


def interval(values: object) -> tuple[float, float]:
    """The middle 90%."""
    low, high = np.quantile(values, [0.05, 0.95])  # type: ignore[call-overload]
    return float(low), float(high)
