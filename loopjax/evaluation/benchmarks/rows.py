"""The rows of a benchmark's file, each knowing where it came from so that errors can say."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopjax.data.files import open_text
from loopjax.data.formats import uncompressed_name
from loopjax.data.records import read_records
from loopjax.data.scored import task_sources
from loopjax.data.sources import Source
from loopjax.errors import UserError, listing, require
from loopjax.storage.paths import map_paths

# How publishers and Hugging Face withhold the answers of a test split.
_WITHHELD = (None, "", "-1")
_WITH_CAPITALS = ("answerKey", "answerA", "answerB", "answerC")


@dataclass(frozen=True)
class BenchmarkRow:
    """Keys may be dotted paths into nested objects, such as `question.stem`."""

    fields: dict[str, Any]
    place: str

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")

    def get(self, key: str) -> Any:
        value: Any = self.fields
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def value(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise self.error(
                f"'{key}' is missing or null. The fields are: {listing(self.fields)}. Correct the "
                "row, or check that the file is for this task. A table's first row must name its "
                "columns."
            )
        return value

    def text(self, key: str, *, may_be_blank: bool = False) -> str:
        return self._checked_text(key, self.value(key), may_be_blank)

    def texts(self, key: str) -> list[str]:
        return [self._checked_text(key, value, False) for value in self.choices(key)]

    def choices(self, key: str) -> list[Any]:
        values = self.value(key)
        if not isinstance(values, list) or len(values) < 2:
            raise self.error(f"'{key}' must be a list of two or more choices, not {values!r:.60}.")
        return values

    def whole_number(self, key: str) -> int:
        spelling = spell_label(self.value(key))
        if not spelling.isdecimal():
            raise self.error(f"'{key}' must be a whole number, not {self.get(key)!r:.60}.")
        return int(spelling)

    def gold(self, key: str, labels: Sequence[object]) -> int:
        """The position among `labels` of the one that the field `key` names."""
        label = None if self.get(key) is None else spell_label(self.get(key))
        if label in _WITHHELD:
            raise self.error(
                f"the row is unlabelled ('{key}' gives no answer), as in a test split whose "
                "answers are withheld. Use the validation split."
            )
        known = [spell_label(candidate) for candidate in labels]
        if label not in known:
            raise self.error(f"'{key}' is {self.get(key)!r:.60}; expected {' or '.join(known)}.")
        return known.index(label)

    def _checked_text(self, key: str, value: object, may_be_blank: bool) -> str:
        if not isinstance(value, str):
            raise self.error(f"'{key}' must hold text, not {value!r:.60}.")
        if not (may_be_blank or value.strip()):
            raise self.error(f"'{key}' holds blank text.")
        return value


def spell_label(value: object) -> str:
    """One spelling for 1, "1" and pandas's 1.0, since exports differ in a label's type."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def read_rows(source: Source) -> Iterator[BenchmarkRow]:
    for place, fields in read_records(source):
        if source.kind not in ("csv", "tsv"):
            yield BenchmarkRow(fields, place)
        elif any(cell.strip() for cell in fields.values()):  # Spreadsheets save empty rows.
            yield BenchmarkRow({_as_published(name): cell for name, cell in fields.items()}, place)


def _as_published(name: str) -> str:
    """People type a table's header, so its case and its spaces are forgiven."""
    name = name.strip().lower()
    return next((own for own in _WITH_CAPITALS if own.lower() == name), name)


def read_task_rows(task: str, path: str, for_examples: bool = False) -> list[BenchmarkRow]:
    read = _piqa_rows if task == "piqa" else read_rows
    contents = map_paths(lambda file: list(read(file)), task_sources(task, path, for_examples))
    rows = [row for content in contents for row in content]
    require(rows, f"{path} holds no rows.")
    return rows


def _piqa_rows(source: Source) -> Iterator[BenchmarkRow]:
    """The publisher keeps the labels of `valid.jsonl` in `valid-labels.lst`, one a line."""
    rows, path = list(read_rows(source)), source.path
    if not rows or any("label" in row.fields for row in rows):
        yield from rows
        return
    rows[0].text("sol1")  # Another task's file should not be reported as lacking labels.
    labels_path = path.with_name(f"{Path(uncompressed_name(path)).stem}-labels.lst")
    require(
        labels_path.is_file(),
        f"{path} is unlabelled and {labels_path.name} is not beside it. Put it there; "
        "PIQA's test split has no public labels, so use the validation split.",
    )
    with open_text(labels_path) as file:
        labels = [
            BenchmarkRow({"label": text}, f"{labels_path}, line {line}").gold("label", range(2))
            for line, text in enumerate(file, 1)
            if text.strip()
        ]
    require(
        len(labels) == len(rows),
        f"{labels_path} has {len(labels)} labels but {path} has {len(rows)} rows. "
        "They must pair line by line.",
    )
    for row, label in zip(rows, labels, strict=True):
        yield BenchmarkRow({**row.fields, "label": label}, row.place)
