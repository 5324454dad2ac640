"""Streams some columns of a CSV or TSV file, with every cell as the text that it is.

pyarrow's reader would take the rest of a file into an unclosed quote, and counts no lines.
"""

import csv
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from loopjax.data.files import BYTE_ORDER_MARK, open_text
from loopjax.data.formats import Caller, Choose, Record, column_index, missing_field, option_name
from loopjax.data.sources import Source
from loopjax.errors import UserError, counted, listing, require

HEADER_FIRST = "The first row must be the one that names the columns."

_LONGEST_CELL = 2**31 - 1
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTING = (
    'A cell that holds the delimiter, a line break or a quote must be in "quotes", '
    "with its own quotes doubled."
)


def delimited_rows(source: Source, choose: Choose) -> Iterator[tuple[int, Record]]:
    """Each row's chosen cells, with the line on which it starts."""
    path, delimiter = source.path, "," if source.kind == "csv" else "\t"
    rows = _rows(path, delimiter)
    line, header = next(rows, (0, []))
    if not header:
        return
    place = f"{path}, line {line}"
    _require_delimiter(place, header, delimiter, source.caller)
    names = [name if name.strip() else f"column {n}" for n, name in enumerate(header, start=1)]
    columns = {field: _column(place, names, field, source.caller) for field in choose(names)}
    for line, row in rows:
        if len(row) != len(names) and _is_blank(row):
            yield line, dict.fromkeys(columns, "")
        elif len(row) != len(names):
            raise UserError(
                f"{path}, line {line}: the row has {counted(len(row), 'cell')}, and the header "
                f"{len(names)} column(s) ({listing(names)}). Give every row one cell for each "
                f"column. {HEADER_FIRST} {_QUOTING}"
            )
        # Files joined with `cat` repeat their header. With one column, it may as well be text.
        elif len(row) == 1 or [row[0].removeprefix(BYTE_ORDER_MARK), *row[1:]] != header:
            yield line, {field: row[column] for field, column in columns.items()}


def _rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """From the first that is not blank, which shows whether a space follows each delimiter."""
    csv.field_size_limit(_LONGEST_CELL)  # Its default is shorter than a book's chapter.
    with open_text(path) as file:
        filled = (
            (n, text) for n, text in enumerate(file, 1) if not _is_blank(_cut(text, delimiter))
        )
        start, first = next(filled, (0, ""))
        later_cells = [cell for cell in _cut(first, delimiter)[1:] if cell]
        is_spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
        held: list[str] = []

        def lines() -> Iterator[str]:
            for text in chain([first], file):
                held.append(text)
                yield text

        line = start
        try:
            for row in csv.reader(
                lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
            ):
                if row:
                    if is_spaced:  # `csv` also drops the spaces that start a row.
                        row[0] = held[0].removesuffix(held[0].lstrip(" ")) + row[0]
                    yield line, row
                line += len(held)
                held.clear()
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: a quote is not closed, or text follows the closing quote "
                f"in the same cell ({str(error).expandtabs(1)}). {_QUOTING} Cells are divided by "
                f"{_DELIMITERS[delimiter]}."
            ) from None


def _cut(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _is_blank(row: list[str]) -> bool:
    return not any(cell and not cell.isspace() for cell in row)


def _column(place: str, names: list[str], field: str, caller: Caller) -> int:
    # People type a header, so its case and its spaces are forgiven.
    typed = [field if name.strip().lower() == field.lower() else name for name in names]
    if field not in typed + names:
        raise UserError(f"{missing_field(place, field, names, caller)} {HEADER_FIRST}")
    column = column_index(place, names if field in names else typed, field, caller)
    require(
        not (column and names[column].startswith(" ")),  # So may its cells, hiding their quotes.
        f"{place}: a space comes before the name {field.strip()!r} in the header, so that "
        "column's cells may be misread. Save the file with no spaces after its "
        "delimiters.",
    )
    return column


def _require_delimiter(place: str, header: list[str], delimiter: str, caller: Caller) -> None:
    other = next((mark for mark in _DELIMITERS if len(header) == 1 and mark in header[0]), None)
    if other is None or other == delimiter:
        return
    remedy = f"Save it with {_DELIMITERS[delimiter]}"
    if format := {",": "csv", "\t": "tsv"}.get(other):
        rename = f"Give it the suffix .{format}"
        remedy = f"Set {option_name('format', caller)} to {format}" if caller else rename
    raise UserError(
        f"{place}: the header {header[0][:120]!r} is divided by {_DELIMITERS[other]}, "
        f"not by {_DELIMITERS[delimiter]}. {remedy}."
    )
