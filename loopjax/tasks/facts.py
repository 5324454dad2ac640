"""Random facts to learn by heart: a task that needs storage, and no reasoning."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from jaxtyping import Int
from pydantic import Field

from loopjax.tasks.task import Batch, ShippedTask

TABLE_STREAM, BATCH_STREAM = 0, 1
MOST_FACTS = 2**24


def name_tokens(facts: int) -> int:
    """The vocabulary: as many first names as last names, enough to pair one for each fact."""
    return 2 * (math.isqrt(facts - 1) + 1)


@dataclasses.dataclass
class FactsTask(ShippedTask):
    """Pairs of names have random answers, which are drawn from the seed.

    A pair is one position, the sum of two embeddings. Nothing can be inferred, so nothing is held
    out: validation asks every fact once.

    Args:
        facts: The number of pairs.
        answers: The number of answers to choose from.
    """

    batch_size: int
    seed: int
    facts: Annotated[int, Field(ge=1, le=MOST_FACTS)] = 4096
    answers: Annotated[int, Field(ge=2)] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        draws = np.random.default_rng((self.seed, TABLE_STREAM))
        self._table = draws.integers(self.answers, size=self.facts, dtype=np.int32)

    def batch(self, step: int) -> Batch:
        draws = np.random.default_rng((self.seed, BATCH_STREAM, step))
        return self._ask(draws.integers(self.facts, size=self.batch_size))

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        return (self._ask(n + np.arange(batch_size)) for n in range(0, self.facts, batch_size))

    def validate_apart(self) -> None:
        """Facts are there to be memorised, and a search's own seed draws other ones."""

    def _ask(self, numbers: Int[np.ndarray, " batch"]) -> Batch:
        """A number past the last fact is padding."""
        real, numbers = numbers < self.facts, numbers % self.facts
        side = name_tokens(self.facts) // 2
        names = np.stack([numbers // side, side + numbers % side], -1)
        return {
            "inputs": names[:, None].astype(np.int32),
            "targets": self._table[numbers, None],
            "weights": real[:, None].astype(np.float32),
        }
