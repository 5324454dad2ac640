"""Where puzzles come from, a file or a program's memory, and each one's input and output there."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from loopjax.data.arrow import HasList, plain
from loopjax.data.files import open_text
from loopjax.data.formats import HAVE_FIELDS
from loopjax.data.records import read_records
from loopjax.data.sources import Source
from loopjax.errors import UserError, listing, require

# The names of an input's field and of its output's.
FIELDS = {
    "input": "output",
    "inputs": "targets",
    "question": "answer",
    "prompt": "answer",
    "puzzle": "solution",
    "quizzes": "solutions",
    "puzzles": "solutions",
}
NAMING = (
    "The first row of a table must name its fields. Name two of them as one of these pairs: "
    f"{'; '.join(map(' and '.join, FIELDS.items()))}."
)


@dataclasses.dataclass(frozen=True)
class InMemory:
    """Stands where a file does. Its items are values of JSON."""

    items: list[Any]
    kind = "memory"

    def __str__(self) -> str:
        return "The list of puzzles"


Origin = Source | InMemory


@runtime_checkable
class DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...
    def to_dict(self, orient: str) -> Any: ...


def names_or_puzzles(given: Any, spelling: re.Pattern | None) -> list[Any] | InMemory:
    """A string is a puzzle if it has their `spelling` and no file has that name."""

    def is_name(item: Any) -> bool:
        if isinstance(item, str) and spelling and spelling.fullmatch(item):
            return os.path.exists(item)
        return isinstance(item, str | os.PathLike)

    if isinstance(given, DataFrame):
        given = given.to_dict("records")
    elif isinstance(given, HasList):
        given = given.tolist()
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    items = [given] if is_one else list(given)
    require(items, "No puzzle was given.")
    if all(map(is_name, items)):
        return items
    require(
        not any(isinstance(item, os.PathLike) for item in items),
        "Files and puzzles are mixed in one list. Give them in separate calls.",
    )
    items = plain(items)
    return InMemory([items] if all(type(item) is int for item in items) else items)


def read_pairs(source: Origin) -> Iterator[tuple[str, Any, Any]]:
    """Each row's place, its input, and its output or None."""
    names, pair = None, list[str]()
    for place, record in _records(source):
        if list(record.values()).count("") == len(record):  # a blank row of a table
            continue
        if list(record) != names:  # Millions of rows may have the same ones.
            names = list(record)
            pair = _pair_in(names, place)
        given, answer = record[pair[0]], record[pair[1]] if len(pair) > 1 else None
        if isinstance(given, bytes) or isinstance(answer, bytes):
            raise UserError(f"{place}: the text is not UTF-8. Save it as UTF-8.")
        yield place, given, None if answer == "" else answer


def _records(source: Origin) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(source, InMemory):
        for number, item in enumerate(source.items, 1):
            yield f"Puzzle {number}", item if item and isinstance(item, dict) else {"input": item}
        return
    if source.kind == "text":
        with open_text(source.path) as file:  # It refuses a workbook or UTF-16, and says which.
            file.read(1)
    require(
        source.kind in HAVE_FIELDS,
        f"{source} is not in a format with named fields, so its inputs cannot be told from its "
        "outputs. Give a JSON Lines, CSV or Parquet file in which each row has an input and an "
        "output.",
    )

    def choose(names: Sequence[str]) -> list[str]:
        pair = _pair_in(names, str(source))
        if source.kind not in ("csv", "tsv"):
            return pair
        # The other cells tell a row that has lost its puzzle from one that is blank.
        return pair + [name for name in names if name not in pair and names.count(name) == 1]

    yield from read_records(source, choose)


def _pair_in(names: Sequence[str], place: str) -> list[str]:
    """The input's field, and the output's if there is one."""
    spelt = {name.strip().lower(): name for name in names}
    given = next((name for name in FIELDS if name in spelt), None)
    if given is None:
        is_undivided = len(names) == 1 and {";", "\t", ","} & set(names[0])
        remedy = (
            "Divide its cells by commas in a .csv file, or by tabs in a .tsv file."
            if is_undivided
            else NAMING
        )
        raise UserError(
            f"{place} has the fields {listing(names)}, and none of them is recognised "
            f"as the puzzle's input. {remedy}"
        )
    answers = [name for name in (FIELDS[given], *FIELDS.values()) if name in spelt]
    return [spelt[name] for name in (given, *answers[:1])]
