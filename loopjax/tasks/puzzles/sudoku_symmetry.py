"""The changes that leave a Sudoku the same puzzle, and a number that none of them changes."""

import collections
import itertools
import math

import numpy as np
from jaxtyping import Bool, Int, UInt64

from loopjax.tasks.puzzles.sudoku_solver import Grids

# So few that the work on them stays in a CPU's cache.
_CHUNK = 128


def shuffled(
    grids: Int[np.ndarray, "alike puzzles cells"], rng: np.random.Generator
) -> Int[np.ndarray, "alike puzzles cells"]:
    """Relabels digits, permutes bands, stacks and their lines, and transposes half the puzzles."""
    count, side = grids.shape[1], math.isqrt(grids.shape[2])
    box = math.isqrt(side)

    def order(*shape: int) -> np.ndarray:
        return rng.random((count, *shape)).argsort(-1)

    def lines() -> np.ndarray:
        return (box * order(box)[..., None] + order(box, box)).reshape(-1, side)

    rows, columns = lines(), lines()
    places = side * rows[:, :, None] + columns[:, None]
    places = np.where(rng.random((count, 1, 1)) < 0.5, places, places.swapaxes(1, 2))
    digits = np.concatenate([np.zeros((count, 1), int), 1 + order(side)], 1).astype(grids.dtype)
    own = np.arange(count)[:, None]
    return digits[own, grids[:, own, places.reshape(count, -1)]]


def small_repeats(
    puzzles: Int[np.ndarray, "2 puzzles 16"],
    others: Int[np.ndarray, "2 others 16"],
    symmetries: bool,
    reveals: bool,
) -> Bool[np.ndarray, " puzzles"]:
    """Whether each 4 x 4 puzzle, which comes with its solution, is one of `others`.

    With `symmetries` it may be shuffled, and if training `reveals` cells, either may have more
    clues than the other.
    """
    # For each solution, and each set of cells as 16 bits: whether one of `others` has those clues.
    taken: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(2**16, bool))
    for places in _small_orders() if symmetries else [np.arange(16)]:
        solutions, clues = _small_forms(others[:, :, places], relabels=symmetries)
        for solution in np.unique(solutions).tolist():
            taken[solution][clues[solutions == solution]] = True

    solutions, clues = _small_forms(puzzles, relabels=symmetries)
    repeats = np.zeros(len(clues), bool)
    for solution, exact in taken.items():
        more = fewer = exact.reshape((2,) * 16)
        if reveals:
            for cell in range(16):
                more = np.logical_or.accumulate(more, cell)
                fewer = np.flip(np.logical_or.accumulate(np.flip(fewer, cell), cell), cell)
        repeats |= (solutions == solution) & (more | fewer).ravel()[clues]
    return repeats


def _small_orders() -> list[Int[np.ndarray, " 16"]]:
    """The 128 ways in which `shuffled` moves the cells of a 4 x 4 grid."""
    lines = [x for x in itertools.permutations(range(4)) if x[0] // 2 == x[1] // 2]
    squares = [4 * np.array(rows)[:, None] + columns for rows in lines for columns in lines]
    return [x.ravel() for square in squares for x in (square, square.T)]


def _small_forms(
    puzzles: Int[np.ndarray, "2 puzzles 16"], relabels: bool
) -> tuple[Int[np.ndarray, " puzzles"], Int[np.ndarray, " puzzles"]]:
    """A number for each solution, and one for the cells that have clues."""
    grids, digits = puzzles[0], puzzles[1].astype(int) - 1
    if relabels:  # Each digit is named by its place in the first row.
        digits = np.take_along_axis(digits[:, :4].argsort(1), digits, 1)
    return digits @ 4 ** np.arange(16), (grids > 0) @ 2 ** np.arange(16)


def signatures(solutions: Grids) -> UInt64[np.ndarray, " puzzles"]:
    """Equal for solutions that a symmetry joins, and seldom for others.

    Any two rows, or columns, define a permutation of the digits, whose cycles no symmetry changes.
    """
    parts = (solutions[n : n + _CHUNK].reshape(-1, 9, 9) for n in range(0, len(solutions), _CHUNK))
    found = [_mixed(_of_rows(part) + _of_rows(part.swapaxes(1, 2))) for part in parts]
    return np.concatenate([np.zeros(0, np.uint64), *found])


def _of_rows(grids: Int[np.ndarray, "puzzles 9 9"]) -> UInt64[np.ndarray, " puzzles"]:
    first, second = np.triu_indices(9, 1)
    count, own = len(grids), np.arange(len(grids))
    # Flat indices, with puzzles along the last axis, are many times faster than `take_along_axis`.
    digits = (grids.transpose(2, 1, 0).astype(int, order="C") - 1) * 9 * count + own
    places = np.empty(81 * count, int)
    places[digits + count * np.arange(9)[:, None]] = np.arange(9)[:, None, None]
    home = np.arange(9 * 36 * count).reshape(9, 36, count)
    turn = power = places.take(digits[:, first] + count * second[:, None]) * 36 * count + home[0]
    cycles = (first // 3 == second // 3).astype(np.uint64)[:, None]
    # How many digits come back after two, three and four turns tells them apart.
    for _ in range(3):
        power = turn.take(power)
        cycles = np.uint64(10) * cycles + (power == home).sum(0, dtype=np.uint8)
    pairs = np.zeros((count, 9, 9), np.uint64)
    pairs[:, first, second] = pairs[:, second, first] = _mixed(cycles).T
    bands = _mixed(pairs.sum(-1)).reshape(-1, 3, 3).sum(-1)
    return _mixed(_mixed(bands).sum(-1))


def _mixed(x: UInt64[np.ndarray, "..."]) -> UInt64[np.ndarray, "..."]:
    """SplitMix64, so that a sum of these stands for a set."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))
