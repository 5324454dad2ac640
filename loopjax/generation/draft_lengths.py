"""Chooses how many tokens to draft, or none, from the guesses that were kept and the times seen.

Most of the time goes to the length that has been fastest. Now and then another is tried, since
texts and machines change. It reads no clock, so hosts that tell it the same make the same choices.
"""

import math
from collections import Counter, deque
from typing import NamedTuple

# Without a `lookahead`.
FIRST_LENGTH, LONGEST = 4, 16
# A round's time is the least of so many calls, since one may compile or be interrupted.
TIMINGS = 3
# A trial is long enough that the host's part in it is small, and that it judges several guesses.
TRIAL_SECONDS, TRIAL_ROUNDS = 0.02, 3
# Trials may lose this share of the time, and each is taken to lose at least half of its own.
TRIAL_BUDGET, LEAST_LOSS = 0.015, 0.5
# Plain decoding is the safe choice, so a draft must beat it by a margin. A win by less than the
# noise of a busy machine is checked again whenever the time spent has doubled.
MARGIN, NOISE = 1.05, 1.5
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
        longest, first = lookahead or LONGEST, lookahead or FIRST_LENGTH
        self._lengths = [longest >> halved for halved in range(int(longest).bit_length() + 1)]
        self._timings: dict[int, deque[float]] = {}
        self._last_used: dict[int, float] = {}
        # The lengths on trial, with the seconds that each has had. A request's end may cut a call.
        self._trials = {first: 0.0, 0: 0.0}
        self._unsettled = Counter[int]()
        self._kept = self._refused = self._elapsed = self._credit = 0.0
        self._compile_seconds = LEAST_COMPILE_SECONDS

    def choose(self, seconds: float | None) -> tuple[int, int]:
        """The next call's length, and its rounds, which take at most about `seconds`."""
        length, wanted = self._next()
        if length not in self._timings:
            return length, 1
        wanted = max(wanted, self._trial_seconds(length))
        wanted = wanted if seconds is None else min(wanted, seconds)
        return length, max(1, round(wanted / self._round_seconds(length)))

    @property
    def is_timing(self) -> bool:
        """Whether the call just chosen is a trial. The seconds of any other are not read."""
        return bool(self._trials)

    def note(self, length: int, seconds: float, tally: Tally) -> None:
        if not tally.rounds:
            return
        if length:
            self._kept = MEMORY * self._kept + tally.kept
            self._refused = MEMORY * self._refused + tally.refused
        if length in self._trials:
            self._note_trial(length, seconds, tally.rounds)
        self._unsettled[length] += tally.rounds
        if not self._trials:
            self._settle()

    def _settle(self) -> None:
        """The best length earns the time that the others lose."""
        for length, rounds in self._unsettled.items():
            seconds = rounds * self._round_seconds(length)
            share = TRIAL_BUDGET if length == self._best() else -self._loss(length)
            self._credit += share * seconds
            self._elapsed += seconds
            self._last_used[length] = self._elapsed
        self._unsettled.clear()

    def _note_trial(self, length: int, seconds: float, rounds: int) -> None:
        timings = self._timings.setdefault(length, deque(maxlen=TIMINGS))
        if timings:
            self._trials[length] += seconds
        else:
            self._compile_seconds = max(self._compile_seconds, seconds)
        timings.append(max(seconds, 1e-9) / rounds)
        if self._trials[length] > 0.75 * self._trial_seconds(length):
            del self._trials[length]

    def charge(self, seconds: float) -> None:
        """Time that a change of length lost, and that is no part of any round."""
        self._credit -= seconds

    def _next(self) -> tuple[int, float]:
        """A length, and the seconds to give it if those are more than a trial's."""
        if self._trials:
            return next(iter(self._trials)), 0
        best = self._best()
        # A new length is compiled once it would have saved the time that this takes.
        hoped = min(self._lengths, key=self._token_seconds)
        gain = 1 - self._token_seconds(hoped) / self._token_seconds(best)
        if gain * self._elapsed > self._compile_seconds:
            return self._try(hoped)
        other = min(self._timings.keys() - {best}, key=self._last_used.__getitem__)
        price = self._loss(other) * self._trial_seconds(other)
        wait = (price - self._credit) / TRIAL_BUDGET
        if best and self._token_seconds(0) < NOISE * self._token_seconds(best):
            wait, other = min((wait, other), (2 * self._last_used[0] - self._elapsed, 0))
        return (best, wait) if wait > 0 else self._try(other)

    def _try(self, length: int) -> tuple[int, float]:
        """The best is timed again after it, so that both meet the machine in the same state."""
        self._trials = {length: 0.0, self._best(): 0.0}
        return length, 0

    def _trial_seconds(self, length: int) -> float:
        return max(TRIAL_SECONDS, TRIAL_ROUNDS * self._round_seconds(length))

    def _best(self) -> int:
        return min(self._timings, key=self._token_seconds)

    def _loss(self, length: int) -> float:
        loss = 1 - self._token_seconds(self._best()) / self._token_seconds(length)
        return max(loss, LEAST_LOSS)

    def _token_seconds(self, length: int) -> float:
        """Each guess is taken to be right with the same chance, if those before it were."""
        chance = (self._kept + 0.5) / (self._kept + self._refused + 1)
        tokens = (1 - chance ** (length + 1)) / (1 - chance)
        return self._round_seconds(length) / tokens * (MARGIN if length else 1)

    def _round_seconds(self, length: int) -> float:
        """For one that has not been timed, on the line from no draft to the nearest that has."""
        if length in self._timings:
            return min(self._timings[length])
        near = min(self._timings.keys() - {0}, key=lambda timed: abs(math.log(timed / length)))
        plain = self._round_seconds(0)
        return plain + max(0, self._round_seconds(near) - plain) * length / near
