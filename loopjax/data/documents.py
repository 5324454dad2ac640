"""Reads documents out of any source of text, the same whatever its format."""

import logging
import pydoc_data.topics
import re
import sysconfig
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.data.files import BLOCK_CHARACTERS, BYTE_ORDER_MARK, open_text
from loopjax.data.formats import DEFAULT_FIELD
from loopjax.data.records import read_records
from loopjax.data.sources import Source
from loopjax.errors import UserError, counted, listing, require
from loopjax.terminal import printable

logger = logging.getLogger("loopjax")

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\f": "\f", r"\r": "\r"}


class TextOptions(NamedTuple):
    """How sources become documents, as the keys of these names under `data.` say."""

    field: str = DEFAULT_FIELD
    separator: str = ""
    special_tokens: bool = False


class Piece(NamedTuple):
    """Some of a document. A text file comes in many, so that its size does not matter."""

    text: str
    ends_document: bool


def whole_documents(pieces: Iterable[Piece]) -> Iterator[str]:
    texts: list[str] = []
    for piece in pieces:
        texts.append(piece.text)
        if piece.ends_document:
            yield "".join(texts)
            texts = []


def read_pieces(
    sources: Iterable[Source],
    field: str = DEFAULT_FIELD,
    separator: str | None = None,
    skipped: Counter[str] | None = None,
) -> Iterator[Piece]:
    """The pieces of every document that is not empty, read only as far as they are asked for.

    `skipped` counts the empty and null rows of each source.
    """
    for source in sources:
        require(
            not source.is_tokenized,
            f"{source} holds tokens, and text is needed here. Name the original text files.",
        )
        has_text = in_document = False
        for piece in _pieces(source, field, separator):
            if piece.text or in_document:
                yield piece
                in_document = not piece.ends_document
                has_text = has_text or bool(piece.text.strip())
            elif skipped is not None and source.kind != "text":
                skipped[str(source)] += 1
        require(has_text, f"{source} is empty: it holds no text.")


def report_skipped(skipped: Counter[str], places: Sequence[str] = ()) -> None:
    """`places` are those of the first few rows."""
    if skipped:
        rows = counted(skipped.total(), "empty or null row")
        lead = "See" if len(places) == skipped.total() else "The first are"
        where = f" {lead} {printable('; '.join(places))}." if places else ""
        logger.info("Skipped %s of %s.%s", rows, listing(skipped), where)


def _pieces(source: Source, field: str, separator: str | None) -> Iterator[Piece]:
    if source.kind == "text":
        return _text_pieces(source.path, _unescaped(separator or ""))
    if source.kind == "builtin":
        return (Piece(text, True) for text in _python_documents())
    rows = read_records(source, lambda _: (field,))
    return (Piece(as_text(row[field], field, place), True) for place, row in rows)


def _text_pieces(path: Path, separator: str) -> Iterator[Piece]:
    with open_text(path) as file:
        rest = ""
        while block := file.read(BLOCK_CHARACTERS):
            *ended, rest = (rest + block).split(separator) if separator else [block]
            yield from (Piece(text, True) for text in ended)
            # Keep what may be the start of a separator that the next block completes.
            certain = max(len(rest) - len(separator), 0)
            yield Piece(rest[:certain], False)
            rest = rest[certain:]
        yield Piece(rest, True)


def as_text(text: Any, field: str, place: str) -> str:
    if text is None:
        return ""
    try:
        if isinstance(text, bytes):
            text = text.decode()
        elif not isinstance(text, str):
            found = type(text).__name__
            raise UserError(f"{place}: the field '{field}' is of type {found}, and must be text.")
        elif not text.isascii():
            text.encode()  # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    except UnicodeError as error:
        raise UserError(f"{place}: the text is not UTF-8 ({error.args[-1]}).") from None
    return _with_line_feeds(text.removeprefix(BYTE_ORDER_MARK))


def _python_documents() -> Iterator[str]:
    """The language reference and the standard library's top-level modules."""
    documents = dict(pydoc_data.topics.topics)
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        if not path.name.startswith("_sysconfigdata"):  # It differs with each installation.
            documents[path.name] = path.read_text(encoding="utf-8", errors="replace")
    # Scrambled, so that the held-out end has both prose and code.
    for name in sorted(documents, key=lambda name: (zlib.crc32(name.encode()), name)):
        yield documents[name]


def _unescaped(separator: str) -> str:
    """A shell passes '\\n' on as two characters."""
    return _with_line_feeds(re.sub(r"\\[ntfr]", lambda match: _ESCAPES[match[0]], separator))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
