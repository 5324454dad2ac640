"""Gives a table's numbers the same types, whichever format it was saved in."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from loopjax.data.answer_layouts import is_blank
from loopjax.data.formats import Record
from loopjax.data.records import read_records
from loopjax.data.sources import Source

# As programs write numbers. Other spellings, such as 007 or 3.10, may be codes or versions.
_NUMERAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?", re.ASCII)


def with_numbers(
    source: Source, records: Iterable[tuple[str, Record]]
) -> Iterator[tuple[str, Record]]:
    """pandas makes floats of a column of integers if one is missing, and they stay so.

    A CSV file has no types, so a column holds numbers if all its cells are numerals and one has a
    decimal point. Digits alone may be a string of bits.
    """
    is_text = source.kind in ("csv", "tsv")

    def column(field: str) -> Iterator[Any]:
        rows = read_records(source, lambda names: [field] if field in names else names[:1])
        return (row[field] for _, row in rows if not is_blank(row.get(field)))

    @functools.cache
    def holds_numerals(field: str) -> bool:
        return all(map(_is_numeral, column(field))) and any("." in x for x in column(field))

    @functools.cache
    def is_whole(field: str) -> bool:
        floats = (float(x) for x in column(field) if is_text or type(x) is float)
        return all(x.is_integer() and abs(x) <= 2**53 for x in floats)

    def typed(field: str, cell: Any) -> Any:
        if is_text and _is_numeral(cell) and holds_numerals(field):
            cell = float(cell) if "." in cell else int(cell)
        return int(cell) if type(cell) is float and is_whole(field) else cell

    for place, record in records:
        yield place, {field: typed(field, cell) for field, cell in record.items()}


def _is_numeral(cell: Any) -> bool:
    """One that reading it as a number would not spell otherwise."""
    if not (isinstance(cell, str) and _NUMERAL.fullmatch(cell)):
        return False
    return cell == repr(float(cell) if "." in cell else int(cell))
