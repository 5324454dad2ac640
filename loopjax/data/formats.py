"""The formats of a user's files, the suffixes that name them, and the options for reading them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from loopjax.data.files import COMPRESSIONS
from loopjax.errors import UserError, listing, require, unknown

FileFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "bin"]

FORMATS: dict[FileFormat, str] = {
    "text": "plain text",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "bin": "token ids",
}
# These are read in place, so they cannot be compressed.
BINARY_FORMATS = ("parquet", "arrow", "bin")

_SUFFIXES: dict[str, FileFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".bin": "bin",
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".tokens", ".raw"), "text"),
}
_SHARD_NUMBER = re.compile(r"[-._]\d+(-of-\d+)?$")

# Who reads the text. None is a command that has none of these options, such as `eval`.
Caller = Literal["prepare", "train"] | None
# From the names of a row's fields, those that are wanted.
Choose = Callable[[Sequence[str]], Sequence[str]]
Record = dict[str, Any]

DEFAULT_FIELD = "text"
HAVE_FIELDS = {"jsonl", "json", "csv", "tsv", "parquet", "arrow", "tfds"}
_OTHER_KINDS = {"tfds": "TFDS", "store": "prepared tokens", "builtin": "Python's own text"}


def uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def format_suffix(path: Path) -> str:
    """The suffix under any compression and shard number: '.jsonl' for 'a.jsonl.07.gz'."""
    return Path(_SHARD_NUMBER.sub("", uncompressed_name(path).lower())).suffix


def format_of(path: Path) -> FileFormat | None:
    return _SUFFIXES.get(format_suffix(path))


def buried_format(path: Path) -> FileFormat | None:
    """One that the name holds before an unknown ending, as in 'a.jsonl.part1'."""
    found = (_SUFFIXES.get(suffix) for suffix in re.findall(r"\.[a-z]+", path.name.lower()))
    return next((format for format in found if format not in (None, "text")), None)


class TypedField(str):
    """A field that the user spelt out, so that it must be used even if it is the default."""


def option_name(option: str, caller: Caller) -> str:
    return f"data.{option}" if caller == "train" else f"--{option} ({option}= in Python)"


def require_format(format: str) -> None:
    if format and format not in FORMATS:
        raise unknown("format", format, FORMATS)


def require_options_apply(
    kinds: Collection[str], field: str, separator: str | None, format: str | None, caller: Caller
) -> None:
    """Refuses an option that no source of these kinds would heed."""
    if format and format not in kinds:
        option, reason = "format", "It applies to none of them. Leave it out"
    elif (field != DEFAULT_FIELD or isinstance(field, TypedField)) and not HAVE_FIELDS & {*kinds}:
        option, reason = "field", "Only tables and JSON have fields. Leave it out"
        if "text" in kinds:
            reason += f", or name the files' format with {option_name('format', caller)}"
    elif separator and "text" not in kinds:
        option, reason = "separator", "It divides plain text alone. Leave it out"
    else:
        return
    raise UserError(
        f"{option_name(option, caller)} would be ignored: the sources are read as "
        f"{describe_kinds(kinds)}. {reason}."
    )


def missing_field(place: str, field: str, present: Iterable[str], caller: Caller) -> UserError:
    remedy = (
        f"Choose one with {option_name('field', caller)}"
        if caller
        else f"Give a copy of the file in which the text's field is named {field!r}"
    )
    # Quoted where a space would otherwise hide why a name differs.
    names = [name if name and name == name.strip() else repr(name) for name in present]
    fields = listing(names, most=40) or "none"
    if caller == "train" and field == DEFAULT_FIELD and {"messages", "prompt", "answer"} & {*names}:
        remedy += ", or train on its answers with task.kind=answers"
    return UserError(f"{place}: no field {str(field)!r}. The fields are: {fields}. {remedy}.")


def column_index(place: str, names: Sequence[str], field: str, caller: Caller) -> int:
    if field not in names:
        raise missing_field(place, field, names, caller)
    require(names.count(field) == 1, f"{place} has several columns named '{field}'. Keep one.")
    return names.index(field)


def describe_kinds(kinds: Iterable[str]) -> str:
    words: dict[str, str] = {**{str(key): name for key, name in FORMATS.items()}, **_OTHER_KINDS}
    return " and ".join(words[kind] for kind in dict.fromkeys(kinds))
