"""The floor: the best answer from the table and the last action, with no execution."""

import collections

import numpy as np
from jaxtyping import Bool, Int

from loopjax.tasks import mealy


def guessed(
    tokens: Int[np.ndarray, "examples header+length 4"],
    answers: Int[np.ndarray, "examples length 2"],
) -> Bool[np.ndarray, " examples"]:
    length = answers.shape[1]
    return (np.array([_likeliest(row, length) for row in tokens]) == answers[:, -1]).all(-1)


def _likeliest(tokens: Int[np.ndarray, "header+length 4"], length: int) -> tuple[int, int]:
    """Of all start states and earlier actions, which are equally likely."""
    table = tokens[: -length - 1]
    firsts = mealy.ROW_STATE, mealy.ROW_INPUT, mealy.ROW_NEXT, mealy.ROW_OUTPUT
    state, symbol, after, output = (table[table[:, 0] != mealy.BLANK] - firsts).T
    walks = np.ones(state.max() + 1)  # How many end in each state.
    for _ in range(length - 1):
        walks = np.bincount(after, walks[state], len(walks))
    counts: dict[tuple[int, int], float] = collections.defaultdict(float)
    for row in np.flatnonzero(symbol == tokens[-1, 0] - mealy.ACTION):
        counts[after[row], output[row]] += walks[state[row]]
    return max(sorted(counts), key=counts.__getitem__)
