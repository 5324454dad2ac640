"""Reads Sudoku from files that have a puzzle on each line, or in each record."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopjax.data.files import BYTE_ORDER_MARK, open_text
from loopjax.data.sources import Source
from loopjax.errors import UserError, require
from loopjax.tasks.puzzles import sudoku_solver as solver
from loopjax.tasks.puzzles.origins import FIELDS, NAMING, InMemory, Origin, read_pairs
from loopjax.tasks.puzzles.sudoku_solver import Grids

_DIGITS = bytes.maketrans(b"0123456789._*-", bytes([*range(10), 0, 0, 0, 0]))
_CELLS = {4: b"01234._*-", 9: b"0123456789._*-"}
_BLANKS = re.compile(r"[0._*-]")
_BETWEEN_CELLS = re.compile(r"[\t,;:|\"']")
# A shorter word of digits is taken for a rating, a date or a name.
_SHORTEST_GRID = {16: 13, 81: 25}
_SIDES = {16: 4, 81: 9}
_FAULTS = {
    0: "the puzzle has no solution",
    2: "the puzzle has more than one solution",
    solver.GAVE_UP: "the puzzle has too few clues for its solution to be found",
}


def read_sudoku(sources: Sequence[Origin], side: int) -> tuple[np.ndarray, Grids, Grids]:
    """Places, puzzles and solutions. A solution that is left out is worked out."""
    places, digits, cells = [], bytearray(), side * side
    for source in sources:
        for place, puzzle, solution in _rows(source, side):
            places.append(place)
            digits += _digits(puzzle, side, place, "puzzle")
            is_unknown = solution is None
            digits += bytes(cells) if is_unknown else _digits(solution, side, place, "solution")
    require(places, f"{', '.join(map(str, sources))} holds no puzzle.")
    grids, solutions = np.frombuffer(digits, np.uint8).reshape(-1, 2, cells).swapaxes(0, 1)

    def refuse(faulty: np.ndarray, fault: str) -> None:
        if faulty.any():
            more = f" The same holds for {faulty.sum() - 1:,} more." if faulty.sum() > 1 else ""
            raise UserError(f"{places[faulty.argmax()]}: {fault}.{more}")

    given = solutions.any(1)
    # A large collection may hold a few full grids, but only beside their own solutions.
    is_full = grids.all(1)
    refuse(
        is_full & (is_full.all() | ~solutions.all(1)),
        "the puzzle has no blank, so it is a solution. Give the puzzle in its place",
    )
    refuse(solver.repeats_a_digit(grids), "a row, column or box of the puzzle repeats a digit")
    refuse(given & ~solutions.all(1), "the solution has blanks")
    refuse(
        solver.repeats_a_digit(solutions), "a row, column or box of the solution repeats a digit"
    )
    refuse(given & ((grids != solutions) & (grids > 0)).any(1), "the solution changes a clue")
    if not given.all():
        found = np.ones(len(grids), int)
        found[~given], solutions[~given] = solver.solve(grids[~given])
        for count, fault in _FAULTS.items():
            refuse(found == count, fault)
    return np.array(places, object), grids, solutions


def _rows(source: Origin, side: int) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(source, InMemory):
        count = len(source.items)
        is_one_grid = count in _SIDES.values() and all(_is_line(x, count) for x in source.items)
        return read_pairs(InMemory([source.items]) if is_one_grid else source)
    if source.kind == "text" or (source.kind in ("csv", "tsv") and not _has_header(source)):
        return _lines(source, side * side)
    return read_pairs(source)


def _is_line(row: Any, side: int) -> bool:
    return isinstance(row, list) and len(row) == side and all(type(x) is int for x in row)


def _has_header(table: Source) -> bool:
    with open_text(table.path) as file:
        first = next((line for line in file if line.strip(", \t\n")), "")
    names = first.lower().split("," if table.kind == "csv" else "\t")
    return any(name.strip('" \n') in (*FIELDS, *FIELDS.values()) for name in names)


def _lines(source: Source, cells: int) -> Iterator[tuple[str, str, str | None]]:
    """Shorter words, such as a name or a rating, are passed over, and so is a heading."""
    has_hashes_as_blanks = re.compile(rf"(?=#*[1-9])[1-9#]{{{cells}}}(?![\d#])").match
    usual = re.compile(rf"(?=[1-9]*[0.])([0-9.]{{{cells}}})(?:[\t ,]([1-9]{{{cells}}}))?")
    name = str(source)
    with open_text(source.path) as file:
        for number, line in enumerate(file, 1):
            line, place = line.lstrip(BYTE_ORDER_MARK).rstrip("\n"), f"{name}, line {number}"
            if found := usual.fullmatch(line):
                yield place, found[1], found[2]
                continue
            parts = _BETWEEN_CELLS.split(line if has_hashes_as_blanks(line) else line.split("#")[0])
            grids = [grid for part in parts for grid in _grids_in(part, cells)]
            if not grids and _is_heading(" ".join(parts).lower().split()):
                continue
            puzzle, *solution = sorted(grids, key=lambda x: -len(re.findall("[^1-9]", x))) or [""]
            is_solution = bool(re.fullmatch(f"[1-9]{{{cells}}}", puzzle))
            words = [] if grids else " ".join(parts).split()
            for word in words:
                _require_size(word, cells, place, "puzzle")
            is_header = source.kind != "text" and number == 1 and not grids
            require(
                puzzle and len(solution) <= 1 and not is_solution,
                f"{place}: expected a puzzle of {cells} characters, with 0 or . for a blank. "
                "Write one puzzle on each line, either alone or with its solution. "
                f"{'No grid here has a blank, so the puzzle seems to be missing. ' * is_solution}"
                f"The line is {line[:100]!r}.{f' {NAMING}' * is_header}",
            )
            yield place, puzzle, next(iter(solution), None)


def _grids_in(text: str, cells: int) -> list[str]:
    """Also those that are damaged, so that they are refused and not passed over."""
    words = text.split()
    is_spaced_evenly = len({*map(len, words)}) == 1 and len("".join(words)) == cells
    if words and (is_spaced_evenly or re.fullmatch(rf"[1-9 ]{{{cells}}}", text)):
        return [words[0] if len(words[0]) == cells else text]
    return [word for word in words if _is_grid(word, cells)]


def _is_grid(word: str, cells: int) -> bool:
    letters = len(re.findall(r"[A-Za-z]", word))
    if not letters:
        return len(word) >= _SHORTEST_GRID[cells]
    if len(word) == cells and re.fullmatch(r"\d*([A-Za-z])(\d|\1)*", word):  # A letter for a blank.
        return True
    return len(word) > 0.75 * cells and 2 * letters < len(word)


def _is_heading(words: Sequence[str]) -> bool:
    has_numbers = any(re.match(r"[\d.]", word) for word in words)
    return not words or (any(word in FIELDS for word in words) and not has_numbers)


def _require_size(grid: str, cells: int, place: str, name: str) -> None:
    theirs, ours = _SIDES.get(len(grid)), _SIDES[cells]
    if theirs and theirs != ours and re.fullmatch(rf"[0-{theirs}._*-]+", grid):
        raise UserError(
            f"{place}: the {name} is {theirs} x {theirs}, and the task is {ours} x {ours}. Give "
            f"grids of that size, or train a model with task.size={theirs}."
        )


def _digits(grid: Any, side: int, place: str, name: str) -> bytes:
    # The usual case comes first, as a file may have millions.
    plain = grid.encode() if isinstance(grid, str) and grid.isascii() else b""
    if len(plain) == side * side and not plain.translate(None, _CELLS[side]):
        return plain.translate(_DIGITS)
    # A list of whole puzzles as numbers looks like one list of cells.
    first = grid[0] if grid and isinstance(grid, list) else grid
    if type(first) in (int, float) and (first is grid or first >= 10**side):
        raise UserError(
            f"{place}: the {name} is a number, which loses zeros at its start and may be rounded. "
            "Read it as text, as with pandas.read_csv(FILE, dtype=str)."
        )
    if isinstance(grid, list):
        rows = [row if isinstance(row, list | str) else [row] for row in grid]
        grid = "".join(str(x) if len(str(x)) == 1 else "?" for row in rows for x in row)
    require(grid not in (None, ""), f"{place}: the {name} is missing. Add it.")
    require(isinstance(grid, str), f"{place}: the {name} must be text or a list, not {grid!r:.40}.")
    require(
        not re.fullmatch(r"\d[.,]?\d*[eE]\+\d+", grid),
        f"{place}: the {name} is {grid}, so a spreadsheet has rounded it as a number. Save that "
        "column as text, from the original file.",
    )
    spaced = grid.replace("\r", "").replace("\n", "")
    grid, cells = "".join(grid.split()), side * side
    # Spaces are blanks only where nothing else is. Otherwise they set cells or rows apart.
    if len(grid) < cells and " " in spaced and not _BLANKS.search(grid) and name == "puzzle":
        grid = spaced.replace(" ", "0")
    _require_size(grid, cells, place, name)
    if bad := re.search(rf"[^0-{side}._*-]", grid):
        raise UserError(
            f"{place}: the {name} has {bad[0]!r} in cell {bad.start() + 1}. A cell is a digit from "
            f"1 to {side}, or 0 or . for a blank."
        )
    require(
        len(grid) == cells,
        f"{place}: the {name} has {len(grid)} cells, and a {side} x {side} grid has {cells}.",
    )
    return grid.encode().translate(_DIGITS)
