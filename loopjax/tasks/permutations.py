"""Composing permutations: a task that needs steps of computation, and almost no storage."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import Field

from loopjax.errors import require
from loopjax.settings import Loops
from loopjax.tasks.held_out import HeldOut, codes_of, digest_of, joined
from loopjax.tasks.task import Batch, Rows, ShippedTask

TRAIN_STREAM, VALIDATION_STREAM, TEST_STREAM = 0, 1, 2
MOST_ITEMS, TEST_ROWS = 6, 2048
VALIDATION_DRAWS, VALIDATION_ROWS_A_DRAW = 8, 64


@dataclasses.dataclass
class PermutationsTask(ShippedTask):
    """A row is a sequence of shuffles, and each target is the order so far.

    Tokens and targets number the permutations in lexicographic order. No held-out row is trained
    on, though its first few shuffles, which have few forms, also open rows of training.

    Args:
        items: How many things are shuffled.
        length: The shuffles in a row.
    """

    batch_size: int
    seed: int
    items: Annotated[int, Field(ge=2, le=MOST_ITEMS)] = 3
    length: Loops = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        orders = np.array(list(itertools.permutations(range(self.items))))
        digits = self.items ** np.arange(self.items)[::-1]
        # Row: the order so far. Column: the shuffle.
        self._next = np.searchsorted(orders @ digits, orders[:, orders] @ digits).astype(np.int32)

    @functools.cached_property
    def held_out(self) -> HeldOut:
        streams = ((VALIDATION_STREAM, index) for index in range(VALIDATION_DRAWS))
        parts = [self._draw(stream, VALIDATION_ROWS_A_DRAW) for stream in streams]
        sets = {
            "test": self._draw((TEST_STREAM,), TEST_ROWS),
            "validation": joined(parts),
        }
        remedy = "task.length or task.items"
        return HeldOut(sets, self._draw, lambda rows: codes_of(rows["inputs"]), remedy)

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        held = sum(len(rows["inputs"]) for rows in self.held_out.sets.values())
        return self.held_out.fingerprint(held / len(self._next) ** self.length)

    @property
    def valid_fingerprint(self) -> str:  # type: ignore[override]
        return digest_of(self.held_out.sets["validation"]["inputs"])

    def batch(self, step: int) -> Batch:
        numbers = TRAIN_STREAM, self.seed, int(step)
        return self.held_out.avoided(self._draw(numbers, self.batch_size), numbers)

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        return self.held_out.batches("validation", batch_size)

    def validate_apart(self) -> None:
        self.held_out.replace("validation")

    def test_rows(self, count: int) -> Batch:
        """The same for every seed."""
        require(
            count <= TEST_ROWS,
            f"Only {TEST_ROWS:,} test rows are kept out of training, and more were asked for. "
            "Ask for fewer.",
        )
        return {name: x[:count] for name, x in self.held_out.sets["test"].items()}

    def _draw(self, stream: tuple[int, ...], count: int) -> Rows:
        draws = np.random.default_rng(stream)
        inputs = draws.integers(len(self._next), size=(count, self.length), dtype=np.int32)
        orders = itertools.accumulate(inputs.T, lambda order, shuffle: self._next[order, shuffle])
        targets = np.stack(list(orders), 1)
        return {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, np.float32)}
