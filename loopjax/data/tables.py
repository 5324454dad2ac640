"""Streams some columns of a table: CSV, TSV, Parquet or Arrow."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from loopjax.data.files import BYTE_ORDER_MARK, name_or_stream, open_text
from loopjax.data.options import Caller, missing_field, option_name
from loopjax.data.packages import import_for
from loopjax.errors import UserError, require
from loopjax.storage.paths import in_bucket

# From the names of a row's fields, those that are wanted.
Choose = Callable[[Sequence[str]], Sequence[str]]
Record = dict[str, Any]

_ROWS = 256
_LONGEST_CELL = 2**31 - 1
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTING = (
    'A cell that holds the delimiter, a line break or a quote must be in "quotes", '
    "with its own quotes doubled."
)


def delimited_rows(
    path: Path, delimiter: str, choose: Choose, caller: Caller
) -> Iterator[tuple[int, Record]]:
    """Each row's chosen cells, with the line on which it starts."""
    rows = _lines(path, delimiter)
    line, header = next(((line, row) for line, row in rows if not _is_blank(row)), (0, []))
    if not header:
        return
    columns = {}
    for field in choose(header):
        # People type a header, so its case and a space after a name are forgiven. A space before
        # one is not: every cell may then start with a space, which would hide its quotes.
        names = header
        if field not in header:
            names = [field if name.rstrip().lower() == field.lower() else name for name in header]
        if field not in names:
            raise _bad_header(f"{path}, line {line}", header, delimiter, field, caller)
        columns[field] = _column_index(path, names, field, caller)
    for line, row in rows:
        if len(row) != len(header) and _is_blank(row):
            yield line, dict.fromkeys(columns, "")
        elif len(row) != len(header):
            raise UserError(
                f"{path}, line {line}: the row has {len(row)} cell{'s' * (len(row) != 1)}, and "
                f"the header {len(header)}. {_QUOTING}"
            )
        # Files joined with `cat` repeat their header. With one column, it may as well be text.
        elif len(row) == 1 or [row[0].removeprefix(BYTE_ORDER_MARK), *row[1:]] != header:
            yield line, {field: row[column] for field, column in columns.items()}


def parquet_rows(path: Path, choose: Choose, caller: Caller) -> Iterator[Record]:
    pyarrow = import_for(f"Reading {path}", "pyarrow", "pyarrow")
    parquet = import_for(f"Reading {path}", "pyarrow.parquet", "pyarrow")
    try:
        # These settings stream a row group, which can be the whole file.
        with parquet.ParquetFile(name_or_stream(path), buffer_size=1 << 20, pre_buffer=False) as f:
            fields = _chosen(path, f.schema_arrow.names, choose, caller)
            batches = f.iter_batches(_ROWS, columns=fields, use_threads=False)
            yield from _records(pyarrow, batches, fields)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short, damaged or not Parquet: {error}") from None


def arrow_rows(path: Path, choose: Choose, caller: Caller) -> Iterator[Record]:
    """Arrow's stream format, which `datasets` writes, or its file format."""
    pyarrow = import_for(f"Reading {path}", "pyarrow", "pyarrow")
    try:
        # Mapped, since one batch can be the whole file.
        with path.open("rb") if in_bucket(path) else pyarrow.memory_map(str(path)) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            fields = _chosen(path, reader.schema.names, choose, caller)
            batches = reader
            if not is_stream:
                batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from _records(pyarrow, batches, fields)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short, damaged or not Arrow: {error}") from None


def _records(pyarrow: Any, batches: Iterable[Any], fields: list[str]) -> Iterator[Record]:
    for batch in batches:
        columns = (_cells(pyarrow, batch.column(field)) for field in fields)
        yield from (dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True))


def _cells(pyarrow: Any, column: Any) -> Iterator[Any]:
    # Decoded row by row instead, so that an error can name the row.
    as_bytes = {pyarrow.string(): pyarrow.binary(), pyarrow.large_string(): pyarrow.large_binary()}
    if column.type in as_bytes:
        column = column.view(as_bytes[column.type])
    column.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones.
    for start in range(0, len(column), _ROWS):
        yield from column.slice(start, _ROWS).to_pylist()


def _chosen(path: Path, names: list[str], choose: Choose, caller: Caller) -> list[str]:
    return [names[_column_index(path, names, field, caller)] for field in choose(names)]


def _column_index(path: Path, names: list[str], field: str, caller: Caller) -> int:
    if field not in names:
        raise missing_field(str(path), field, names, caller)
    require(names.count(field) == 1, f"{path} has several columns named '{field}'. Keep one.")
    return names.index(field)


def _lines(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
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
