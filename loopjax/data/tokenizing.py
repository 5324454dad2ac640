"""Encodes a stream of documents in bounded memory, to the ids that each would get whole."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from loopjax.data.documents import Piece
from loopjax.data.store import Tokens
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError

SPAN_CHARACTERS = 1 << 15
_BATCH_CHARACTERS = 1 << 21
_BATCH_SPANS = 1 << 13
_CONTEXT = 128
_CUTS_TRIED = 8
_WORD_END = re.compile(r"(?<=[^\W_])[^\w']")

Encode = Callable[[Sequence[str]], list[Tokens]]


class _Span(NamedTuple):
    text: str
    context_tokens: int  # The first ids are of text that the span before has covered.
    ends_document: bool


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, special_tokens: bool = False
) -> Iterator[tuple[Tokens, int]]:
    """Blocks of ids, with end-of-text after each document, and how many documents each ends.

    With `special_tokens`, a document is read as a prompt is, but gets no start token.
    """
    encode = partial(_with_special_tokens, tokenizer) if special_tokens else tokenizer.encode_arrays
    if tokenizer.is_bytes and not special_tokens:  # Bytes can be cut anywhere.
        spans: Iterable[_Span] = (_Span(text, 0, ends_document) for text, ends_document in pieces)
    else:
        spans = _spans(pieces, encode)
    # The tokenizer spreads a batch over the cores, while this thread reads the next one.
    with ThreadPoolExecutor(max_workers=1) as encoder:
        running: list[Future[tuple[Tokens, int]]] = []
        for batch in _batches(spans):
            running.append(encoder.submit(_encode, batch, encode, tokenizer.end_of_text))
            if len(running) > 1:
                yield running.pop(0).result()
        yield from (future.result() for future in running)


def _with_special_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Tokens]:
    encoded = tokenizer.encode_prompts(texts, start=False)
    if (largest := max(ids.max(initial=0) for ids in encoded)) >= tokenizer.vocab_size:
        raise UserError(
            f"A document holds {tokenizer.decode_verbatim([largest], special=True)!r}, a token "
            "that only the files beside tokenizer.json declare. Add it to added_tokens there, or "
            "save the tokenizer again with transformers."
        )
    return encoded


def _spans(pieces: Iterable[Piece], encode: Encode) -> Iterator[_Span]:
    """Cuts long documents. A span repeats some text, as a tokenizer may treat a start apart."""
    text, context_tokens, searched = "", 0, 0
    for piece in pieces:
        text += piece.text
        start = 0
        while (position := max(start + SPAN_CHARACTERS, searched)) + 2 * _CONTEXT < len(text):
            searched = min(position + SPAN_CHARACTERS, len(text) - _CONTEXT)
            if found := _find_cut(text, position, searched, encode):
                cut, next_context_tokens = found
                yield _Span(text[start:cut], context_tokens, False)
                start, context_tokens, searched = cut - _CONTEXT, next_context_tokens, 0
        text, searched = text[start:], max(searched - start, 0)
        if piece.ends_document:
            yield _Span(text, context_tokens, True)
            text, context_tokens, searched = "", 0, 0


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


def _encode(batch: list[_Span], encode: Encode, end_of_text: int | None) -> tuple[Tokens, int]:
    end = np.array([] if end_of_text is None else [end_of_text], np.uint32)
    arrays = []
    for span, ids in zip(batch, encode([s.text for s in batch]), strict=True):
        arrays.append(ids[span.context_tokens :])
        if span.ends_document:
            arrays.append(end)
    tokens = np.concatenate(arrays, dtype=np.uint32, casting="unsafe")
    return tokens, sum(span.ends_document for span in batch)
