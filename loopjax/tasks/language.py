"""What the made-up languages share: rows that are drawn afresh, with every token scored."""

import abc
import functools
from collections.abc import Iterator

import numpy as np

from loopjax.errors import require
from loopjax.tasks.held_out import HeldOut, codes_of
from loopjax.tasks.task import Batch, Rows, ShippedTask

TRAIN_STREAM, VALIDATION_STREAM, TEST_STREAM = 0, 1, 2
MOST_TOKENS = 2**22


class LanguageTask(ShippedTask):
    """A language in which the chance of each token is known. A subclass gives the fields."""

    batch_size: int
    seed: int
    length: int
    valid_rows: int

    @property
    @abc.abstractmethod
    def _first_tokens(self) -> int:
        """How many tokens can begin a row, each as likely as the next."""

    @abc.abstractmethod
    def _draw(self, seed: tuple[int, ...], count: int) -> Rows:
        """The arrays of a batch, and `surprise`: minus the log of each target's chance."""

    def check(self) -> None:
        require(
            self.length * self.valid_rows <= MOST_TOKENS,
            f"task.length times task.valid_rows must be at most {MOST_TOKENS:,}. Lower one.",
        )

    @functools.cached_property
    def held_out(self) -> HeldOut:
        """The same rows at every seed."""
        streams = {"test": TEST_STREAM, "validation": VALIDATION_STREAM}
        sets = {name: self._draw((0, stream), self.valid_rows) for name, stream in streams.items()}
        return HeldOut(sets, self._draw, lambda rows: codes_of(rows["inputs"]), "task.length")

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        # A row's last target is no part of its inputs.
        surprises = (rows["surprise"][:, :-1].sum(1) for rows in self.held_out.sets.values())
        chance = sum(np.exp(-each).sum() / self._first_tokens for each in surprises)
        return self.held_out.fingerprint(chance)

    def batch(self, step: int) -> Batch:
        numbers = self.seed, TRAIN_STREAM, int(step)
        return _examples(self.held_out.avoided(self._draw(numbers, self.batch_size), numbers))

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        return map(_examples, self.held_out.batches("validation", batch_size))

    def diagnosis_batches(self, batch_size: int) -> Iterator[Batch]:
        return map(_examples, self.held_out.batches("test", batch_size))

    def validate_apart(self) -> None:
        self.held_out.replace("validation")


def _examples(rows: Rows) -> Batch:
    return {name: rows[name] for name in ("inputs", "targets", "weights")}
