"""Composing permutations: a task that needs steps of computation, and almost no storage."""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from loopjax.errors import require
from loopjax.tasks.task import Batch, Task

TRAIN_STREAM, VALIDATION_STREAM, TEST_STREAM = 0, 1, 2
MOST_ITEMS, VALIDATION_EXAMPLES = 6, 512


@dataclasses.dataclass
class PermutationsTask(Task):
    """A row is a sequence of shuffles, and each target is the order so far.

    Tokens and targets number the permutations in lexicographic order.

    Args:
        items: How many things are shuffled.
        length: The shuffles in a row.
    """

    batch_size: int
    seed: int
    items: int = 3
    length: int = 16

    def __post_init__(self) -> None:
        require(2 <= self.items <= MOST_ITEMS, f"task.items must be 2 to {MOST_ITEMS}.")
        require(self.length >= 1, "task.length must be at least 1.")
        orders = np.array(list(itertools.permutations(range(self.items))))
        digits = self.items ** np.arange(self.items)[::-1]
        # Row: the order so far. Column: the shuffle.
        self._next = np.searchsorted(orders @ digits, orders[:, orders] @ digits).astype(np.int32)

    def batch(self, step: int) -> Batch:
        return self._draw((TRAIN_STREAM, self.seed, step), self.batch_size)

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        count = -(-VALIDATION_EXAMPLES // batch_size)
        return (self._draw((VALIDATION_STREAM, index), batch_size) for index in range(count))

    def test_rows(self, count: int) -> Batch:
        """The same for every seed."""
        return self._draw((TEST_STREAM,), count)

    def _draw(self, stream: tuple[int, ...], count: int) -> Batch:
        draws = np.random.default_rng(stream)
        inputs = draws.integers(len(self._next), size=(count, self.length), dtype=np.int32)
        orders = itertools.accumulate(inputs.T, lambda order, shuffle: self._next[order, shuffle])
        targets = np.stack(list(orders), 1)
        return {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, np.float32)}
