"""Arithmetic with worked steps, as a language: `7+2-3=96+1=7-3-1+2=435`, with every token scored.

After each `=` come the running totals of the terms before it, modulo 10. The terms cannot be
foreseen. For a total, a model must count its way back to the right term, and then apply it.
"""

import dataclasses
import math
from typing import Annotated

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from pydantic import Field

from loopjax.limits import MOST_LOOPS
from loopjax.tasks.language import LanguageTask
from loopjax.tasks.task import Rows

# The ids below these are the digits.
PLUS, MINUS, EQUALS = 10, 11, 12
LARGEST_TERM = 3

Text = Int[np.ndarray, "rows length+1"]


@dataclasses.dataclass
class ArithmeticTask(LanguageTask):
    """Sums modulo 10, each followed by its running totals. The vocabulary has 13 ids.

    Args:
        length: The tokens in a row.
        terms: The most terms in a sum.
        valid_rows: The number of held-out rows. Training draws none of them.
    """

    batch_size: int
    seed: int
    length: Annotated[int, Field(ge=2, le=MOST_LOOPS)] = 64
    terms: Annotated[int, Field(ge=1, le=32)] = 9
    valid_rows: Annotated[int, Field(ge=2)] = 512

    @property
    def _first_tokens(self) -> int:
        return 10

    def floors(self, rows: slice = slice(None)) -> tuple[float, float]:
        """The least loss on these rows of a diagnosis, and that with each total's term guessed."""
        test = self.held_out.sets["test"]
        least = float(test["surprise"][rows].mean())
        return least, least + float(test["is_total"][rows].mean()) * math.log(2 * LARGEST_TERM)

    def _draw(self, seed: tuple[int, ...], count: int) -> Rows:
        text, surprise, is_total = self._text(seed, count)
        of_targets = {"targets": text, "surprise": surprise, "is_total": is_total}
        rows = {name: x[:, 1:].copy() for name, x in of_targets.items()}
        return rows | {"inputs": text[:, :-1], "weights": np.ones((count, self.length), np.float32)}

    def _text(
        self, seed: tuple[int, ...], rows: int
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
