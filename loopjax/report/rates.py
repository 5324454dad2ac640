"""Which rate a search chooses."""

import math
from collections.abc import Mapping

# Losses within this share of the lowest are a tie.
TIE = 5e-4


def best_rate(losses: Mapping[float, float]) -> float:
    """From each rate's loss, which is NaN if it diverged.

    Where several rates solve a task, the lowest loss is chance, and may lie beside a rate that
    fails. So the middle of a tie wins, and of two in the middle the one with the lower loss.
    """
    finite = {rate: loss for rate, loss in losses.items() if not math.isnan(loss)}
    if not finite:
        return min(losses)
    lowest = min(finite.values())
    tied = sorted(rate for rate, loss in finite.items() if loss <= lowest + TIE * abs(lowest))
    middle = tied[(len(tied) - 1) // 2], tied[len(tied) // 2]
    return min(middle, key=finite.__getitem__)
