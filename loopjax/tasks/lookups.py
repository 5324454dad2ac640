"""Chains of lookups, as a language: `K d F a c B b M e e a c H`, with every token scored.

A capital letter is a state, and a small one is a move. One fixed table gives the state to which
each move leads from each state. The text tells the state only after a chain of moves, so a model
must follow the chain. The table is random, so two lookups have no shorter form than one after the
other, and a longer chain needs more depth. Most chains are short.
"""

import dataclasses
import functools
import math
from typing import Annotated

import numpy as np
from jaxtyping import Bool, Float, Int
from pydantic import Field

from loopjax.errors import require
from loopjax.limits import MOST_LOOPS
from loopjax.tasks.language import LanguageTask
from loopjax.tasks.task import Batch, Rows

# After the streams that every language has.
TABLE_STREAM = 3


@dataclasses.dataclass
class LookupsTask(LanguageTask):
    """States, each of which follows from the one before by a chain of random moves.

    The vocabulary has `2 * states` ids: the states, and then as many moves.

    Args:
        length: The tokens in a row.
        states: The number of states. The table is the same at every seed.
        longest: The most moves in a chain. A chain of k has a chance in proportion to 1 / k.
        valid_rows: The number of held-out rows. Training draws none of them.
    """

    batch_size: int
    seed: int
    length: Annotated[int, Field(ge=2, le=MOST_LOOPS)] = 24
    states: Annotated[int, Field(ge=2, le=1024)] = 12
    longest: Annotated[int, Field(ge=1)] = 5
    valid_rows: Annotated[int, Field(ge=2)] = 512

    def check(self) -> None:
        require(
            self.longest < self.length,
            f"task.longest must be below task.length={self.length}, so that the longest chain of "
            "moves fits in one row. Lower task.longest, or raise task.length.",
        )
        super().check()

    @functools.cached_property
    def table(self) -> Int[np.ndarray, "moves states"]:
        """Each move permutes the states, so no chain forgets where it began."""
        rng = np.random.default_rng((0, TABLE_STREAM))
        return rng.permuted(np.tile(np.arange(self.states), (self.states, 1)), axis=1)

    @property
    def _first_tokens(self) -> int:
        return self.states

    def lookups(self, batch: Batch) -> Int[np.ndarray, "rows length"]:
        """How many lookups each target takes. It is 0 for a move, which cannot be foreseen."""
        moves = _moves_since_state(batch["inputs"] < self.states)
        return np.where(batch["targets"] < self.states, moves, 0)

    def floors(self, rows: slice = slice(None)) -> tuple[float, float]:
        """The least loss on these rows of a diagnosis, and that with each state guessed."""
        test = self.held_out.sets["test"]
        least, share = test["surprise"][rows].mean(), np.mean(test["targets"][rows] < self.states)
        return float(least), float(least + share * math.log(self.states))

    def _draw(self, seed: tuple[int, ...], count: int) -> Rows:
        rng, shape = np.random.default_rng(seed), (count, self.length + 1)
        chances = 1 / np.arange(1, self.longest + 1)
        chances /= chances.sum()
        # A chain and its state have at least two tokens, so this many chains fill a row.
        chains = 1 + rng.choice(self.longest, (count, self.length // 2 + 1), p=chances)
        places = np.cumsum(chains + 1, axis=1)
        is_state = np.zeros((count, places.max() + 1), bool)
        np.put_along_axis(is_state, np.pad(places, ((0, 0), (1, 0))), True, axis=1)
        is_state = is_state[:, : self.length + 1]

        moves, states = rng.integers(self.states, size=(2, *shape))
        for at in range(1, self.length + 1):
            moved = self.table[moves[:, at], states[:, at - 1]]
            states[:, at] = np.where(is_state[:, at], states[:, at - 1], moved)
        text = np.where(is_state, states, self.states + moves).astype(np.int32)
        return {
            "inputs": text[:, :-1],
            "targets": text[:, 1:].copy(),
            "weights": np.ones((count, self.length), np.float32),
            "surprise": self._surprise(is_state, chances),
        }

    def _surprise(
        self, is_state: Bool[np.ndarray, "rows length+1"], chances: Float[np.ndarray, " longest"]
    ) -> Float[np.ndarray, "rows length"]:
        """Minus the log of each target's chance, given the chance of each length of chain."""
        ends_after = np.pad(chances / np.cumsum(chances[::-1])[::-1], (1, 0))
        ends = ends_after[_moves_since_state(is_state[:, :-1])]
        return -np.log(np.where(is_state[:, 1:], ends, (1 - ends) / self.states))


def _moves_since_state(is_state: Bool[np.ndarray, "rows length"]) -> Int[np.ndarray, "rows length"]:
    places = np.arange(is_state.shape[1])
    return places - np.maximum.accumulate(np.where(is_state, places, 0), axis=1)
