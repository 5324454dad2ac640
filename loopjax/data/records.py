"""The one reader of rows, for corpora, answers, puzzles and benchmarks in every format."""

from collections.abc import Iterator, Mapping
from typing import Any

from loopjax.data.arrow import arrow_rows, plain
from loopjax.data.formats import Choose, Record, missing_field
from loopjax.data.json_objects import read_json_lines, read_json_objects
from loopjax.data.sources import Source
from loopjax.data.tables import delimited_rows
from loopjax.errors import UserError


def read_records(source: Source, choose: Choose = list) -> Iterator[tuple[str, Record]]:
    """Each row's place, in words, and the fields that `choose` picks from all of its names.

    Values are those of JSON, and a missing one is None, also where it was saved as NaN. Only
    what is not UTF-8 stays bytes. A cell of CSV or TSV is always text.
    """
    if source.kind in ("csv", "tsv"):
        unit, rows = "line", delimited_rows(source, choose)
    elif source.kind in ("parquet", "arrow"):
        unit, rows = "row", enumerate(arrow_rows(source, choose), start=1)
    elif source.kind == "tfds":
        from loopjax.data.tfds import read_split

        examples = enumerate(read_split(source.path, source.split), start=1)
        chosen = _chosen(examples, choose, source, "example")
        unit, rows = "example", ((number, plain(row)) for number, row in chosen)
    else:
        read = read_json_lines if source.kind == "jsonl" else read_json_objects
        unit, rows = "line", _chosen(read(source.path), choose, source, "line")
    prefix = f"{source}, {unit}"
    for number, row in rows:
        yield f"{prefix} {number}", row


def _chosen(
    rows: Iterator[tuple[int, Mapping[str, Any]]], choose: Choose, source: Source, unit: str
) -> Iterator[tuple[int, Record]]:
    for number, row in rows:
        try:
            fields = choose(list(row))
        except UserError as error:  # Each row has fields of its own, so the refusal names it.
            place = f"{source}, {unit} {number}"
            raise UserError(str(error).replace(str(source), place, 1)) from None
        for field in fields:
            if field not in row:
                raise missing_field(f"{source}, {unit} {number}", field, row, source.caller)
        yield number, {field: row[field] for field in fields}
