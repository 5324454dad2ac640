"""Streams the objects of JSON Lines, or of a .json file, which may be an array too large to hold.

pyarrow's reader would pad rows with one another's keys, make dates of text, and name no line.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from loopjax.data.files import (
    BLOCK_CHARACTERS,
    BYTE_ORDER_MARK,
    beyond_json_limits,
    open_text,
    parse_json,
    require_shallow,
)
from loopjax.errors import UserError, require

# Python and pandas write NaN for a missing value.
DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))

_ONE_OBJECT_A_LINE = 'JSON Lines has one object a line, such as {"text": "..."}.'
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
# A word or an escape that the block cuts short is reported at its start, up to this far back.
_LONGEST_WORD = 16


def read_json_lines(path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file with its line number, from 1. Skips blank lines."""
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            # Files joined with `cat` have a mark at the start of each part.
            line = line.removeprefix(BYTE_ORDER_MARK)
            if not line or line.isspace():
                continue
            try:
                row = parse_json(line, path, number, DECODER.decode)
            except json.JSONDecodeError as error:
                fault = f"broken JSON ({error.msg}: column {error.pos + 1})"
                raise _not_json_lines(f"{path}, line {number}", fault, line) from None
            if not isinstance(row, dict):
                raise _not_json_lines(f"{path}, line {number}", "not a JSON object", line)
            yield number, row


def _not_json_lines(place: str, fault: str, line: str) -> UserError:
    if line.lstrip().startswith("[") or line.strip() == "{":
        return UserError(
            f"{place}: not a JSON object on a single line. The file seems to hold an array or "
            f"indented JSON, but it is being read as JSON Lines. {_ONE_OBJECT_A_LINE} To read it "
            "as ordinary JSON, give the file the suffix .json."
        )
    return UserError(f"{place}: {fault}, in {line.strip()[:40]!r}. {_ONE_OBJECT_A_LINE}")


def read_json_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the line on which it starts. They follow one another, or stand in an array."""
    with open_text(path) as file:
        reader = _Reader(file, path)
        while reader.peek():
            if not reader.accept("["):
                line, row = reader.next_object()
                require(
                    not _is_whole_table(row),
                    f"{path} holds a whole table as one object, as pandas' to_json writes by "
                    'default. Save it with orient="records".',
                )
                yield line, row
            elif not reader.accept("]"):
                yield reader.next_object()
                while reader.accept(","):
                    yield reader.next_object()
                if not reader.accept("]"):
                    raise reader.error("broken JSON (the array needs ',' or ']', or is cut short)")


def _is_whole_table(row: dict[str, Any]) -> bool:
    if row.keys() in ({"schema", "data"}, {"columns", "index", "data"}):
        return isinstance(row["data"], list)
    return bool(row) and all(
        isinstance(column, dict) and column and all(map(str.isdigit, column))
        for column in row.values()
    )


class _Reader:
    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while not (match := _NOT_BLANK.search(self.text, self.position)):
            self._move_to(len(self.text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def accept(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def next_object(self) -> tuple[int, dict[str, Any]]:
        if self.peek() in ("]", ""):
            raise self.error("broken JSON (the array ends in a comma, or is cut short)")
        if self.peek() != "{":
            start = self.text[self.position :][:20].partition("\n")[0]
            raise self.error(
                f"not a JSON object: the row starts with {start!r}. Write each row as an object, "
                'such as {"text": "..."}'
            )
        line = self.line
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                at_end = error.pos + _LONGEST_WORD >= len(self.text)
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.error(f"broken JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError) as error:
                raise beyond_json_limits(error, self.path, line) from None
            require_shallow(value, self.path, line)
            self._move_to(end)
            return line, value

    def error(self, fault: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {fault}.")

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        # Doubling what is held keeps the time linear in the length of a long object.
        block = self.file.read(max(BLOCK_CHARACTERS, len(self.text) - self.position))
        if block:
            self.text, self.position = self.text[self.position :] + block, 0
        return bool(block)
