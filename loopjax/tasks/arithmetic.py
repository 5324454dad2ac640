"""Arithmetic with worked steps, as a language: `7+2-3=96+1=7-3-1+2=435`, with every token scored.

After each `=` come the running totals of the terms before it, modulo 10. The terms cannot be
foreseen. For a total, a model must count its way back to the right term, and then apply it.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from loopjax.errors import require
from loopjax.tasks.task import Batch, Task

TRAIN_STREAM, VALIDATION_STREAM, TEST_STREAM = 0, 1, 2
# The ids below these are the digits.
PLUS, MINUS, EQUALS = 10, 11, 12
LARGEST_TERM, MOST_TOKENS = 3, 2**22

Text = Int[np.ndarray, "rows length+1"]


@dataclasses.dataclass
class ArithmeticTask(Task):
    """Sums modulo 10, each followed by its running totals. The vocabulary has 13 ids.

    Args:
        length: The tokens in a row.
        terms: The most terms in a sum.
        valid_rows: The number of held-out rows.
    """

    batch_size: int
    seed: int
    length: int = 64
    terms: int = 9
    valid_rows: int = 512

    def __post_init__(self) -> None:
        require(1 <= self.terms <= 32, "task.terms must be 1 to 32.")
        require(
            self.length >= 2 and 2 <= self.valid_rows <= MOST_TOKENS // self.length,
            "task.length and task.valid_rows must each be at least 2, and their product at most "
            f"{MOST_TOKENS:,}.",
        )

    def batch(self, step: int) -> Batch:
        return _examples(self._text([self.seed, TRAIN_STREAM, int(step)], self.batch_size)[0])

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        return self._held_out(VALIDATION_STREAM, batch_size)

    def diagnosis_batches(self, batch_size: int) -> Iterator[Batch]:
        return self._held_out(TEST_STREAM, batch_size)

    def _held_out(self, stream: int, batch_size: int) -> Iterator[Batch]:
        """The same rows at every seed."""
        rows = self._text([0, stream], self.valid_rows)[0]
        for start in range(0, len(rows), batch_size):
            own = rows[start : start + batch_size]
            batch = _examples(np.pad(own, [(0, batch_size - len(own)), (0, 0)]))
            batch["weights"][len(own) :] = 0
            yield batch

    def floors(self, rows: slice = slice(None)) -> tuple[float, float]:
        """The least loss on these rows of a diagnosis, and that with each total's term guessed."""
        _, surprise, is_total = self._text([0, TEST_STREAM], self.valid_rows)
        least = float(surprise[rows, 1:].mean())
        return least, least + float(is_total[rows, 1:].mean()) * math.log(2 * LARGEST_TERM)

    def _text(
        self, seed: list[int], rows: int
    ) -> tuple[Text, Float[np.ndarray, "rows length+1"], Bool[np.ndarray, "rows length+1"]]:
        """Also minus the log of each token's chance, and which tokens are totals."""
        rng, most = np.random.default_rng(seed), self.terms
        shape = rows, self.length // 4 + 1, most
        counts, place = rng.integers(1, most + 1, (*shape[:2], 1)), np.arange(most)
        minus, sizes = rng.integers(0, 2, shape), rng.integers(1, LARGEST_TERM + 1, shape)
        first, used = rng.integers(0, 10, (rows, 1)), place < counts
        totals = (first + (used * sizes * (1 - 2 * minus)).reshape(rows, -1).cumsum(1)) % 10

        def laid_out(
            start: ArrayLike,
            signs: ArrayLike,
            digits: ArrayLike,
            equals: ArrayLike,
            ends: ArrayLike,
        ) -> np.ndarray:
            sign, digit, end = (np.broadcast_to(x, shape) for x in (signs, digits, ends))
            pairs = np.stack([sign, digit], -1).reshape(*shape[:2], -1)
            sums = np.concatenate([pairs, np.broadcast_to(equals, counts.shape), end], -1)
            return np.concatenate([np.broadcast_to(start, first.shape), sums.reshape(rows, -1)], 1)

        kept = np.argsort(~laid_out(True, used, used, True, used), axis=1, kind="stable")
        goes_on = np.where(place, (most - place) / (most + 1 - place), 1)
        tokens, chances, is_total = (
            np.take_along_axis(laid_out(*parts), kept[:, : self.length + 1], 1)
            for parts in (
                (first, PLUS + minus, sizes, EQUALS, totals.reshape(shape)),
                (1, goes_on / 2, 1 / LARGEST_TERM, 1 / (most + 1 - counts), 1),
                (False, False, False, False, True),
            )
        )
        return tokens.astype(np.int32), -np.log(chances), is_total


def _examples(text: Text) -> dict[str, np.ndarray]:
    weights = np.ones(text[:, 1:].shape, np.float32)
    return {"inputs": text[:, :-1], "targets": text[:, 1:], "weights": weights}
