"""What several samples of each item are worth: if any may count, and if one must be chosen."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from loopjax.errors import require
from loopjax.evaluation.benchmarks.metrics import Estimate
from loopjax.limits import require_counts

MOST_SAMPLES = 2**10
# A metric of k samples is named as in pass@8.
AT = "@"


class Samples(NamedTuple):
    """Those of one item. An answer of None is no answer, and has no vote."""

    answers: Sequence[Hashable]
    # How sure the model is of each, if it says so.
    sureness: Float[np.ndarray, " samples"] | None = None

    def part(self, start: int, count: int) -> "Samples":
        own = slice(start, start + count)
        return Samples(self.answers[own], None if self.sureness is None else self.sureness[own])


Choice = Callable[[Samples], int]


def require_samples(samples: int) -> None:
    require_counts(1, samples=samples)
    require(
        samples <= MOST_SAMPLES,
        f"samples={samples} is past the limit of {MOST_SAMPLES:,}. Lower it.",
    )


def surest(samples: Samples) -> int:
    assert samples.sureness is not None
    return int(samples.sureness.argmax())


def commonest(samples: Samples) -> int:
    """A sample with the commonest answer: the surest of them, or else the first."""
    votes = Counter(answer for answer in samples.answers if answer is not None)
    sureness = np.zeros(len(samples.answers)) if samples.sureness is None else samples.sureness
    return max(range(len(sureness)), key=lambda i: (votes[samples.answers[i]], sureness[i]))


def pass_at(k: int, right: int, count: int) -> float:
    """The chance that k of `count` samples hold one that is `right` (Chen et al. 2021)."""
    return 1 - math.comb(count - right, k) / math.comb(count, k)


def item_scores(samples: Samples, right: Bool[np.ndarray, " samples"]) -> dict[str, float]:
    """For all the samples, and for each power of two below. Each score is unbiased.

    A choice among k is scored on every separate run of k samples.
    """
    count = len(right)
    rules: dict[str, Choice] = {"majority": commonest}
    if samples.sureness is not None:
        rules["halting"] = surest
    sizes = sorted({count, *(2**power for power in range(count.bit_length()))})
    scores = {f"pass{AT}{k}": pass_at(k, int(right.sum()), count) for k in sizes}
    for name, rule in rules.items():
        for k in sizes[1:]:
            chosen = [start + rule(samples.part(start, k)) for start in range(0, count - k + 1, k)]
            scores[f"{name}{AT}{k}"] = float(right[chosen].mean())
    return scores


class Measured(NamedTuple):
    """At one depth. Where answers are sampled, `flops` is the mean cost of one sample."""

    metrics: Mapping[str, Estimate]
    flops: float | None = None

    def cost(self, metric: str) -> dict[str, int]:
        """How many samples of an item a metric takes, and their FLOPs."""
        if self.flops is None:
            return {}
        count = int(metric.partition(AT)[2] or 1)
        return {"samples": count, "flops": round(count * self.flops)}
