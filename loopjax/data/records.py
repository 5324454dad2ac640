"""The rows of any source that has fields, whatever its format."""

from collections.abc import Iterator, Mapping
from typing import Any

from loopjax.data.files import read_json_lines
from loopjax.data.json_objects import read_json_objects
from loopjax.data.options import missing_field
from loopjax.data.sources import Source
from loopjax.data.tables import Choose, Record, arrow_rows, delimited_rows, parquet_rows


def read_records(source: Source, choose: Choose) -> Iterator[tuple[str, Record]]:
    """Each row's place, in words, and the fields that `choose` picks from its names."""
    path, kind = source.path, source.kind
    rows: Iterator[tuple[int, Mapping[str, Any]]]
    if kind in ("csv", "tsv"):
        delimiter = "," if kind == "csv" else "\t"
        unit, rows = "line", delimited_rows(path, delimiter, choose, source.caller)
    elif kind in ("parquet", "arrow"):
        read = parquet_rows if kind == "parquet" else arrow_rows
        unit, rows = "row", enumerate(read(path, choose, source.caller), start=1)
    elif kind == "tfds":
        from loopjax.data.tfds import read_examples

        unit, rows = "example", enumerate(read_examples(path, source.split), start=1)
    else:
        unit, rows = "line", read_json_lines(path) if kind == "jsonl" else read_json_objects(path)
    is_chosen, prefix = kind in ("csv", "tsv", "parquet", "arrow"), f"{source}, {unit}"
    for number, row in rows:
        place, fields = f"{prefix} {number}", list(row) if is_chosen else choose(list(row))
        for field in fields:
            if field not in row:
                raise missing_field(place, field, row, source.caller)
        yield place, {field: row[field] for field in fields}
