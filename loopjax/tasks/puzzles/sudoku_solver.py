"""Solves, grades and makes Sudoku, thousands at a time. A grid is a row of digits, 0 for a blank.

Inside, a cell holds a bit for each digit that it may still take, and puzzles lie along the last
axis, so that every operation runs over all of them.
"""

import functools
import math

import numpy as np
from jaxtyping import Bool, Int, UInt16

from loopjax.errors import require

Grids = Int[np.ndarray, "puzzles cells"]
Candidates = UInt16[np.ndarray, "cells puzzles"]

# What solving takes: cells with one digit left, also digits with one place left, or also trials.
GRADES = ("easy", "medium", "hard")
CHUNK = 4096
# A few grids with hardly any clues would take hours.
MOST_SWEEPS, GAVE_UP = 50_000, -1
# Of the puzzles that digging gives, the least share that must be as asked.
LEAST_YIELD = 0.01


@functools.cache
def _units(cells: int) -> tuple[Int[np.ndarray, "units side"], Int[np.ndarray, "3 cells"]]:
    """The cells of each row, column and box, and the three of those that each cell is in."""
    side = math.isqrt(cells)
    grid, box = np.arange(cells).reshape(side, side), math.isqrt(side)
    boxes = grid.reshape(box, box, box, box).swapaxes(1, 2).reshape(side, side)
    units = np.concatenate([grid, grid.T, boxes])
    return units, (np.argsort(units.ravel(), kind="stable") // side).reshape(cells, 3).T


def _candidates(grids: Grids) -> Candidates:
    side = math.isqrt(grids.shape[1])
    return np.array([2**side - 1, *2 ** np.arange(side)], np.uint16)[grids.T.copy()]


def _sweep(cells: Candidates, hidden: bool = True) -> tuple[Candidates, Bool[np.ndarray, " n"]]:
    """One round of deductions, and the puzzles that it shows to be impossible."""
    units, homes = _units(len(cells))
    is_open = cells & (cells - 1) != 0
    settled = (cells * ~is_open)[units]
    taken = np.bitwise_or.reduce(settled, 1)
    dead = (settled.sum(1, dtype=np.uint16) != taken).any(0)
    cells = cells & ~(np.bitwise_or.reduce(taken[homes]) * is_open)
    if hidden:
        once, twice = np.zeros_like(taken), np.zeros_like(taken)
        for member in units.T:
            twice |= once & cells[member]
            once |= cells[member]
        dead |= (once != 2 ** units.shape[1] - 1).any(0)
        forced = cells & np.bitwise_or.reduce((once & ~twice)[homes])
        cells = forced | cells * (forced == 0)
    return cells, dead | (cells == 0).any(0)


def repeats_a_digit(grids: Grids) -> Bool[np.ndarray, " puzzles"]:
    def repeats(part: Grids) -> Bool[np.ndarray, " puzzles"]:
        bits = (1 << part.T.astype(np.uint16, order="C") >> 1)[_units(part.shape[1])[0]]
        return (bits.sum(1, dtype=np.uint16) != np.bitwise_or.reduce(bits, 1)).any(0)

    return np.concatenate([repeats(grids[n : n + CHUNK]) for n in range(0, len(grids), CHUNK)])


def _search(
    cells: Candidates, wanted: int, rng: np.random.Generator | None = None
) -> tuple[Int[np.ndarray, " puzzles"], Grids]:
    """Depth first, until each has `wanted` solutions or no more. Their count, and one of them."""
    size, count = cells.shape
    found, solutions = np.zeros(count, int), np.zeros((count, size), np.uint8)
    stack, depth = np.empty((size, count, size), np.uint16), np.zeros(count, int)
    active, bits = np.arange(count), (2 ** np.arange(math.isqrt(size))).astype(np.uint16)
    counts = (np.arange(2 * bits[-1])[:, None] & bits > 0).sum(1, dtype=np.uint8)
    for _ in range(MOST_SWEEPS):
        if not active.size:
            break
        before, (cells, dead) = cells, _sweep(cells)
        stuck = np.flatnonzero((cells == before).all(0) & ~dead)
        options = counts[cells[:, stuck]]
        is_full = options.max(0) == 1
        full, split = stuck[is_full], stuck[~is_full]
        solutions[active[full]] = 1 + counts[cells[:, full].T - 1]
        found[active[full]] += 1
        dead[full] = True

        at, own = (options[:, ~is_full] - np.uint8(2)).argmin(0), active[split]  # 1 wraps round
        choices = cells[at, split, None] & bits > 0
        tried = bits[(choices * (1 + rng.random(choices.shape)) if rng else choices).argmax(1)]
        cells[at, split] ^= tried
        stack[depth[own], own] = cells[:, split].T
        cells[at, split] = tried
        depth[own] += 1

        ended = dead & ((depth[active] == 0) | (found[active] >= wanted))
        back = dead & ~ended
        own = active[back]
        depth[own] -= 1
        cells[:, back] = stack[depth[own], own].T
        if ended.any():
            active, cells = active[~ended], cells.compress(~ended, 1)
    found[active] = GAVE_UP
    return found, solutions


def solve(grids: Grids) -> tuple[Int[np.ndarray, " puzzles"], Grids]:
    """How many solutions each has (2 for several, or `GAVE_UP`), and one of them."""
    parts = [_search(_candidates(grids[n : n + CHUNK]), 2) for n in range(0, len(grids), CHUNK)]
    found, solutions = map(np.concatenate, zip(*parts, strict=True))
    return found, solutions


def _yields_to(grids: Grids, hidden: bool) -> Bool[np.ndarray, " puzzles"]:
    cells = _candidates(grids)
    while ((after := _sweep(cells, hidden)[0]) != cells).any():
        cells = after
    return (cells & (cells - 1) == 0).all(0)


def grades_of(grids: Grids) -> Int[np.ndarray, " puzzles"]:
    """Places in `GRADES`, of puzzles that have one solution."""
    return 2 - _yields_to(grids, hidden=False).astype(int) - _yields_to(grids, hidden=True)


def _dug(solutions: Grids, clues: int, grade: str, rng: np.random.Generator) -> Grids:
    """Blanks each cell in turn, unless the puzzle would have a second solution or get too hard."""
    grids = solutions.copy()
    for cell in rng.random(grids.shape).argsort(1).T:
        if not (rows := np.flatnonzero((grids > 0).sum(1) > clues)).size:
            break
        trial, at = grids[rows], (np.arange(len(rows)), cell[rows])
        digit, trial[at] = trial[at], 0
        if grade in GRADES[:2]:
            allowed = _yields_to(trial, hidden=grade == "medium")
        else:
            others = _candidates(trial)
            others[at[::-1]] ^= np.uint16(1) << (digit - 1).astype(np.uint16)
            allowed = _search(others, 1)[0] == 0
        grids[rows[allowed]] = trial[allowed]
    return grids


def generate(
    count: int, side: int, clues: int, grade: str, rng: np.random.Generator
) -> tuple[Grids, Grids]:
    """Puzzles with exactly that many clues and one solution each, and those solutions."""
    made, size, kept, tried = list[tuple[Grids, Grids]](), max(count, 256), 0, 0
    while kept < count:
        empty = np.zeros((min(size, CHUNK), side * side), np.uint8)
        solutions = _search(_candidates(empty), 1, rng)[1]
        grids = _dug(solutions, clues, grade, rng)
        good = (grids > 0).sum(1) == clues
        if grade in GRADES:
            good &= grades_of(grids) == GRADES.index(grade)
        made.append((grids[good], solutions[good]))
        kept, tried = kept + int(good.sum()), tried + len(grids)
        require(
            kept >= LEAST_YIELD * tried,
            f"Hardly any {side} x {side} puzzle has task.clues={clues} and task.grade='{grade}'. "
            "At 9 x 9, use at least 22 clues, and at most 38 for a hard puzzle.",
        )
        size = max(256, (count - kept) * tried // kept)
    grids, solutions = (np.concatenate(part)[:count] for part in zip(*made, strict=True))
    return grids, solutions
