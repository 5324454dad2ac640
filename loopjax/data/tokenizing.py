"""Encodes a stream of documents in bounded memory, to the ids that each would get whole."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from loopjax.data.documents import Piece
from loopjax.data.store import Tokens
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError

SPAN_CHARACTERS = 1 << 15
_BATCH_CHARACTERS = 1 << 17
_BATCH_SPANS = 1 << 11
_CONTEXT = 128
_CUTS_TRIED = 8
_WORD_END = re.compile(r"(?<=[^\W_])[^\w']")

Encode = Callable[[Sequence[str]], list[Tokens]]


class _Span(NamedTuple):
    text: str
    context_tokens: int  # The first ids are of text that the span before has covered.
    opens_document: bool
    ends_document: bool


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, special_tokens: bool = False, workers: int = 1
) -> Iterator[tuple[Tokens, int]]:
    """Blocks of ids, and how many documents each ends.

    A document has the tokenizer's start tokens before it, and end-of-text after it. With
    `special_tokens`, its text is read as a prompt's is.
    """
    encode = partial(_with_special_tokens, tokenizer) if special_tokens else tokenizer.encode_arrays
    if tokenizer.is_bytes and not special_tokens:
        spans = _as_they_come(pieces)
    else:
        spans = _spans(pieces, encode)
    encode([""])  # Builds the tokenizer once, rather than in each thread.
    with ThreadPoolExecutor(workers) as encoders:
        running: deque[Future[tuple[Tokens, int]]] = deque()
        for batch in _batches(spans):
            running.append(encoders.submit(_encode, batch, encode, tokenizer))
            if len(running) > 2 * workers:  # None waits for a batch, and memory is bounded.
                yield running.popleft().result()
        yield from (future.result() for future in running)


@contextmanager
def one_thread_a_batch() -> Iterator[None]:
    """`tokenizers` otherwise spreads each batch over a pool of its own, whose size is fixed.

    Every core then idles while a batch's last text is encoded and its ids are converted.
    """
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def _as_they_come(pieces: Iterable[Piece]) -> Iterator[_Span]:
    """Bytes can be cut anywhere."""
    opens_document = True
    for text, ends_document in pieces:
        yield _Span(text, 0, opens_document, ends_document)
        opens_document = ends_document


def _with_special_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Tokens]:
    encoded = tokenizer.encode_prompts(texts, start=False)
    if (largest := max(ids.max(initial=0) for ids in encoded)) >= tokenizer.vocab_size:
        raise UserError(
            "A document holds the token "
            f"{tokenizer.decode_verbatim([largest], special=True)!r}, which is declared in "
            "the tokenizer's other files but is missing from tokenizer.json. Add it to "
            "added_tokens in tokenizer.json, or save the tokenizer again with transformers."
        )
    return encoded


def _spans(pieces: Iterable[Piece], encode: Encode) -> Iterator[_Span]:
    """Cuts long documents. A span repeats some text, as a tokenizer may treat a start apart."""
    text, context_tokens, searched, opens = "", 0, 0, True
    for piece in pieces:
        text += piece.text
        start = 0
        while (position := max(start + SPAN_CHARACTERS, searched)) + 2 * _CONTEXT < len(text):
            searched = min(position + SPAN_CHARACTERS, len(text) - _CONTEXT)
            if found := _find_cut(text, position, searched, encode):
                cut, next_context_tokens = found
                yield _Span(text[start:cut], context_tokens, opens, False)
                opens = False
                start, context_tokens, searched = cut - _CONTEXT, next_context_tokens, 0
        text, searched = text[start:], max(searched - start, 0)
        if piece.ends_document:
            yield _Span(text, context_tokens, opens, True)
            text, context_tokens, searched, opens = "", 0, 0, True


def _find_cut(text: str, start: int, stop: int, encode: Encode) -> tuple[int, int] | None:
    """A word's end where what follows changes no earlier id, and the ids in its context."""
    for match in islice(_WORD_END.finditer(text, start, stop), _CUTS_TRIED):
        cut = match.start()
        alone, followed = encode([text[cut - _CONTEXT : end] for end in (cut, cut + _CONTEXT)])
        if np.array_equal(followed[: len(alone)], alone):
            return cut, len(alone)
    return None


def _batches(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    batch: list[_Span] = []
    characters = 0
    for span in spans:
        batch.append(span)
        characters += len(span.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_SPANS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _encode(batch: list[_Span], encode: Encode, tokenizer: Tokenizer) -> tuple[Tokens, int]:
    start = np.array(tokenizer.start_tokens, np.uint32)
    end = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.uint32)
    arrays = []
    for span, ids in zip(batch, encode([s.text for s in batch]), strict=True):
        # Text that was rendered with its start token gets no second.
        if len(start) and span.opens_document and not (len(ids) and ids[0] == start[0]):
            arrays.append(start)
        arrays.append(ids[span.context_tokens :])
        if span.ends_document:
            arrays.append(end)
    tokens = np.concatenate(arrays, dtype=np.uint32, casting="unsafe")
    return tokens, sum(span.ends_document for span in batch)
