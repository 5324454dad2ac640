"""Chooses how many tokens to draft, or none, from the guesses that were kept and the times seen.

Most of the time goes to the length that has been fastest. Now and then another is tried, since
texts and machines change. It reads no clock, so hosts that tell it the same make the same choices.
"""

import math
from collections import deque
from typing import NamedTuple

# Without a `lookahead`.
FIRST_LENGTH, LONGEST = 4, 16
# A round's time is the least of so many calls, since one may compile or be interrupted.
TIMINGS = 3
# Long enough that the host's part in a call is small.
TRIAL_SECONDS = 0.02
# Trials may lose this share of the time, and each is taken to lose a part of its own.
TRIAL_BUDGET, LEAST_LOSS = 0.02, 0.25
# The weight that earlier guesses keep after each call with drafts.
MEMORY = 0.8
# A program that was found compiled says nothing of what another would cost.
LEAST_COMPILE_SECONDS = 1.0


class Tally(NamedTuple):
    """What a call did. Guesses after the first that is refused are not judged."""

    rounds: int
    kept: int = 0
    refused: int = 0


class DraftLengths:
    """Each length is a program of its own, so they are few: the longest, its halves, and 0."""

    def __init__(self, lookahead: int | None) -> None:
        longest, self._first = lookahead or LONGEST, lookahead or FIRST_LENGTH
        self._lengths = [longest >> halved for halved in range(int(longest).bit_length() + 1)]
        self._timings: dict[int, deque[float]] = {}
        self._last_used: dict[int, float] = {}
        self._kept = self._refused = self._elapsed = self._credit = 0.0
        self._compile_seconds = LEAST_COMPILE_SECONDS

    def choose(self, seconds: float | None) -> tuple[int, int]:
        """The next call's length, and its rounds, which take at most about `seconds`."""
        length, wanted = self._next()
        if length not in self._timings:
            return length, 1
        wanted = wanted if seconds is None else min(wanted, seconds)
        return length, max(1, int(wanted / min(self._timings[length])))

    def note(self, length: int, seconds: float, tally: Tally) -> None:
        if not tally.rounds:
            return
        was_best = length in self._timings and length == self._best()
        timings = self._timings.setdefault(length, deque(maxlen=TIMINGS))
        if not timings:
            self._compile_seconds = max(self._compile_seconds, seconds)
        timings.append(max(seconds, 1e-9) / tally.rounds)
        if length:
            self._kept = MEMORY * self._kept + tally.kept
            self._refused = MEMORY * self._refused + tally.refused
        if len(timings) == TIMINGS:
            decoding = tally.rounds * min(timings)
            self._elapsed += decoding
            self._credit += decoding * (TRIAL_BUDGET if was_best else -self._loss(length))
        self._last_used[length] = self._elapsed

    def charge(self, seconds: float) -> None:
        """Time that a change of length lost, and that is no part of any round."""
        self._credit -= seconds

    def _next(self) -> tuple[int, float]:
        """A length, and the seconds to give it."""
        for length in (self._first, 0, *self._timings):
            if len(self._timings.get(length, ())) < TIMINGS:
                return length, TRIAL_SECONDS
        best = self._best()
        # A new length is compiled once it would have saved the time that this takes.
        hoped = min(self._lengths, key=self._token_seconds)
        gain = 1 - self._token_seconds(hoped) / self._token_seconds(best)
        if gain * self._elapsed > self._compile_seconds:
            return hoped, TRIAL_SECONDS
        other = min(self._timings.keys() - {best}, key=self._last_used.__getitem__)
        price = self._loss(other) * max(TRIAL_SECONDS, min(self._timings[other]))
        if self._credit >= price:
            return other, TRIAL_SECONDS
        return best, max(TRIAL_SECONDS, (price - self._credit) / TRIAL_BUDGET)

    def _best(self) -> int:
        return min(self._timings, key=self._token_seconds)

    def _loss(self, length: int) -> float:
        return max(LEAST_LOSS, 1 - self._token_seconds(self._best()) / self._token_seconds(length))

    def _token_seconds(self, length: int) -> float:
        """Each guess is taken to be right with the same chance, if those before it were."""
        chance = (self._kept + 0.5) / (self._kept + self._refused + 1)
        return self._round_seconds(length) * (1 - chance) / (1 - chance ** (length + 1))

    def _round_seconds(self, length: int) -> float:
        """For one that has not been timed, on the line from no draft to the nearest that has."""
        if length in self._timings:
            return min(self._timings[length])
        near = min(self._timings.keys() - {0}, key=lambda timed: abs(math.log(timed / length)))
        plain = self._round_seconds(0)
        return plain + max(0, self._round_seconds(near) - plain) * length / near
