"""Streams one column of a table: CSV, TSV, Parquet or Arrow."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loopjax.data.files import BYTE_ORDER_MARK, name_or_stream, open_text
from loopjax.data.options import Caller, missing_field, option_name
from loopjax.data.packages import import_for
from loopjax.errors import UserError, require
from loopjax.storage.paths import in_bucket

_ROWS = 256
_LONGEST_CELL = 2**31 - 1
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTING = (
    'A cell that holds the delimiter, a line break or a quote must be in "quotes", '
    "with its own quotes doubled."
)


def delimited_cells(
    path: Path, delimiter: str, field: str, caller: Caller
) -> Iterator[tuple[int, str]]:
    """Each cell of the column, with the line on which its row starts."""
    rows = _delimited_rows(path, delimiter)
    line, header = next(((line, row) for line, row in rows if not _is_blank(row)), (0, []))
    if not header:
        return
    # People type a header, so its case and a space after a name are forgiven. A space before one
    # is not: every cell may then start with a space, which would hide its quotes.
    names = header
    if field not in header:
        names = [field if name.rstrip().lower() == field.lower() else name for name in header]
    if field not in names:
        raise _bad_header(f"{path}, line {line}", header, delimiter, field, caller)
    column = _column_index(path, names, field, caller)
    for line, row in rows:
        if len(row) != len(header) and _is_blank(row):
            yield line, ""
        elif len(row) != len(header):
            raise UserError(
                f"{path}, line {line}: the row has {len(row)} cell{'s' * (len(row) != 1)}, and "
                f"the header {len(header)}. {_QUOTING}"
            )
        # Files joined with `cat` repeat their header. With one column, it may as well be text.
        elif len(row) == 1 or [row[0].removeprefix(BYTE_ORDER_MARK), *row[1:]] != header:
            yield line, row[column]


def parquet_cells(path: Path, field: str, caller: Caller) -> Iterator[Any]:
    pyarrow = import_for(f"Reading {path}", "pyarrow", "pyarrow")
    parquet = import_for(f"Reading {path}", "pyarrow.parquet", "pyarrow")
    try:
        # These settings stream a row group, which can be the whole file.
        with parquet.ParquetFile(name_or_stream(path), buffer_size=1 << 20, pre_buffer=False) as f:
            _column_index(path, f.schema_arrow.names, field, caller)
            batches = f.iter_batches(_ROWS, columns=[field], use_threads=False)
            yield from _cells(pyarrow, (batch.column(field) for batch in batches))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short, damaged or not Parquet: {error}") from None


def arrow_cells(path: Path, field: str, caller: Caller) -> Iterator[Any]:
    """Arrow's stream format, which `datasets` writes, or its file format."""
    pyarrow = import_for(f"Reading {path}", "pyarrow", "pyarrow")
    try:
        # Mapped, since one batch can be the whole file.
        with path.open("rb") if in_bucket(path) else pyarrow.memory_map(str(path)) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            column = _column_index(path, reader.schema.names, field, caller)
            batches = reader
            if not is_stream:
                batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from _cells(pyarrow, (batch.column(column) for batch in batches))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short, damaged or not Arrow: {error}") from None


def _cells(pyarrow: Any, columns: Iterable[Any]) -> Iterator[Any]:
    # Decoded row by row instead, so that an error can name the row.
    as_bytes = {pyarrow.string(): pyarrow.binary(), pyarrow.large_string(): pyarrow.large_binary()}
    for column in columns:
        if column.type in as_bytes:
            column = column.view(as_bytes[column.type])
        column.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones.
        for start in range(0, len(column), _ROWS):
            yield from column.slice(start, _ROWS).to_pylist()


def _column_index(path: Path, names: list[str], field: str, caller: Caller) -> int:
    if field not in names:
        raise missing_field(str(path), field, names, caller)
    require(names.count(field) == 1, f"{path} has several columns named '{field}'. Keep one.")
    return names.index(field)


def _delimited_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(_LONGEST_CELL)  # Its default is shorter than a book's chapter.
    with open_text(path) as file:
        reader, line = csv.reader(file, delimiter=delimiter, strict=True), 1
        try:
            for row in reader:
                if row:
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: a quote is not closed where its cell ends "
                f"({str(error).expandtabs(1)}). {_QUOTING} "
                f"Cells are divided by {_DELIMITERS[delimiter]}."
            ) from None


def _is_blank(row: list[str]) -> bool:
    return not any(cell and not cell.isspace() for cell in row)


def _bad_header(
    place: str, header: list[str], delimiter: str, field: str, caller: Caller
) -> UserError:
    other = next((mark for mark in _DELIMITERS if len(header) == 1 and mark in header[0]), None)
    if other in (None, delimiter):
        error = missing_field(place, field, header, caller)
        if any(name.strip() == field for name in header):
            return UserError(
                f"{error} Or save it with no space after the {_DELIMITERS[delimiter]}."
            )
        return UserError(f"{error} The first row must be the one that names the columns.")
    remedy = f"Save it with {_DELIMITERS[delimiter]}"
    if format := {",": "csv", "\t": "tsv"}.get(other or ""):
        rename = f"Give it the suffix .{format}"
        remedy = f"Set {option_name('format', caller)} to {format}" if caller else rename
    return UserError(
        f"{place}: the header {header[0][:120]!r} is divided by {_DELIMITERS[other or '']}, "
        f"not by {_DELIMITERS[delimiter]}. {remedy}."
    )
