"""Finds held-out text among training tokens, in one pass and in bounded memory.

Held-out text is cut into stretches that are too long to recur by chance, and each is known by a
hash. Where training has one, the match is followed in both directions for as long as it lasts.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64
from tqdm import tqdm

from loopjax.data.store import Tokens
from loopjax.data.stream import Span, TokenStream, common_length, merged
from loopjax.data.tokenizer import Tokenizer

# The fewest bytes that count as a copy. The splits of WikiText-2, which are distinct articles,
# share lines of 54 bytes and passages of 620.
QUESTION_BYTES, DOCUMENT_BYTES, PARAGRAPH_BYTES, PASSAGE_BYTES = 32, 64, 200, 1024
# Shorter lines are copies if they are rare in training, and yet this much of the held-out text.
LINE_BYTES, RARE, COPIED_SHARE = 16, 2, 0.2

_BLOCK = 1 << 20
_MARGIN = 4 * PASSAGE_BYTES  # Tokens on each side of a block: a stretch, and what extends it.
_MOST_THREADS = 16
_FILTER_BITS = 24
_BASE = 0x9E3779B97F4A7C15

Places = Int[np.ndarray, " spans"]
Hashes = UInt64[np.ndarray, " spans"]

_QUESTION = -1  # in place of a place
# Which of the held-out lines it is, and where it was found.
_LINE = np.dtype([("which", "i8"), ("start", "i8"), ("stop", "i8")])
_STRETCH = np.dtype([("hash", "u8"), ("opening", "u8"), ("length", "i8"), ("place", "i8")])


class _Vocabulary:
    """What the search needs to know of each id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = [tokenizer.decode_verbatim([index]) for index in range(tokenizer.vocab_size)]
        # The tables have one more id, which ends documents for a tokenizer that has none.
        self.end = len(texts) if tokenizer.end_of_text is None else tokenizer.end_of_text
        self.sizes = np.maximum(np.pad(tokenizer.token_bytes.astype(np.int64), (0, 1)), 1)
        self.is_solid = np.array([bool(text.strip()) for text in [*texts, ""]])
        self.ends_line = np.array(["\n" in text for text in [*texts, ""]])
        self.is_solid[self.end], self.ends_line[self.end] = False, True
        # Stores of the same text may differ in their start tokens, which count as white space.
        self.starts = tokenizer.start_tokens
        self.is_solid[self.starts] = False
        # A stretch is first known by so many tokens.
        self.opening = QUESTION_BYTES if tokenizer.is_bytes else 6


class _Block:
    """Part of a stream, with margins. It owns the spans that start between them."""

    def __init__(self, stream: TokenStream, start: int, vocabulary: _Vocabulary) -> None:
        self.vocabulary, self.offset = vocabulary, max(start - _MARGIN, 0)
        self.tokens = stream.read(self.offset, start + _BLOCK + _MARGIN)
        self._own = start - self.offset, start - self.offset + _BLOCK
        powers, self._inverses = _powers(len(self.tokens).bit_length())
        self._sums = np.zeros(len(self.tokens) + 1, np.uint64)
        terms = (self.tokens + 1).astype(np.uint64) * powers[: len(self.tokens)]
        np.cumsum(terms, out=self._sums[1:])
        self._solid = np.flatnonzero(vocabulary.is_solid[self.tokens])
        self.ends = np.flatnonzero(self.tokens == vocabulary.end)

    def hashes(self, starts: Places, stops: Places) -> Hashes:
        """Of a polynomial in the tokens, modulo 2**64, so that any span's takes one subtraction."""
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]

    def openings(self) -> UInt64[np.ndarray, " tokens"]:
        differences = self._sums[self.vocabulary.opening :] - self._sums[: -self.vocabulary.opening]
        return differences * self._inverses[: len(differences)]

    def owns(self, starts: Places) -> Bool[np.ndarray, " spans"]:
        return (self._own[0] <= starts) & (starts < self._own[1])

    def documents(self) -> tuple[Places, Places]:
        return self._between(self.ends)

    def lines(self) -> tuple[Places, Places]:
        return self._between(np.flatnonzero(self.vocabulary.ends_line[self.tokens]))

    def document_around(self, places: Places) -> tuple[Places, Places]:
        edges = np.concatenate([[-1], self.ends, [len(self.tokens)]])
        after = np.searchsorted(edges, places)
        return edges[after - 1] + 1, edges[after]

    @functools.cached_property
    def bytes_before(self) -> Int[np.ndarray, " tokens+1"]:
        return np.append(0, np.cumsum(self.vocabulary.sizes[self.tokens]))

    def stretches(self, starts: Places, stops: Places, least: int, place: int | None) -> np.ndarray:
        """The first part of each span of `least` bytes. `place` is the stream's among all texts."""
        before, opening = self.bytes_before, self.vocabulary.opening
        stops = np.minimum(stops, np.searchsorted(before, before[starts] + PASSAGE_BYTES))
        is_long = (before[stops] - before[starts] >= least) & (stops - starts >= opening)
        starts, stops = starts[is_long], stops[is_long]
        stretches = np.zeros(len(starts), _STRETCH)
        stretches["hash"], stretches["length"] = self.hashes(starts, stops), stops - starts
        stretches["opening"] = self.hashes(starts, starts + opening)
        stretches["place"] = _QUESTION if place is None else place + self.offset + starts
        return stretches

    def _between(self, edges: Places) -> tuple[Places, Places]:
        """Without the white space around each."""
        first = np.searchsorted(self._solid, np.append(0, edges + 1))
        last = np.searchsorted(self._solid, np.append(edges, len(self.tokens))) - 1
        starts, stops = self._solid[first[first <= last]], self._solid[last[first <= last]] + 1
        return starts[self.owns(starts)], stops[self.owns(starts)]


class _Found(NamedTuple):
    copies: list[Span]
    # The short held-out lines that a block has, each a `_LINE`.
    lines: np.ndarray


class CopyFinder:
    """An index of held-out `texts`, and of `questions`, which count only if they are whole."""

    def __init__(
        self, texts: Sequence[TokenStream], questions: Sequence[Tokens], tokenizer: Tokenizer
    ) -> None:
        self._vocabulary = _Vocabulary(tokenizer)
        self._text = TokenStream([array for text in texts for array in text.arrays])
        stretches, documents = [np.zeros(0, _STRETCH)], [np.zeros(0, np.uint64)]
        self._lines: list[tuple[Hashes, Places, int]] = []
        offset = 0
        for text in filter(len, texts):
            own = (self._index(block, offset) for block in self._blocks(text))
            long, short, lines, sizes = map(np.concatenate, zip(*own, strict=True))
            stretches.append(long)
            documents.append(short)
            lines, first, counts = np.unique(lines, return_index=True, return_counts=True)
            self._lines.append((lines[counts == 1], sizes[first[counts == 1]], len(text)))
            offset += len(text)
        end, asked = np.array([self._vocabulary.end]), [documents[0]]
        for block in self._blocks(TokenStream([x for ids in questions for x in (ids, end)])):
            asked.append(block.hashes(*block.documents()))
            stretches.append(block.stretches(*block.documents(), QUESTION_BYTES, None))

        self._questions = np.unique(np.concatenate(asked))
        self._documents = np.unique(np.concatenate([*documents, *asked]))
        self._every_line = np.unique(np.concatenate([documents[0], *(x for x, *_ in self._lines)]))
        every = np.concatenate(stretches)
        self._long = every[np.unique(every["hash"], return_index=True)[1]]
        self._hashes = self._long["hash"].copy()
        shapes = np.unique(np.stack([every["opening"], every["length"].astype("u8")], 1), axis=0)
        self._openings, self._lengths = shapes[:, 0].copy(), shapes[:, 1].astype(np.int64)
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[_bucket(self._openings)] = True

    def copies_in(self, streams: Sequence[TokenStream]) -> list[list[Span]]:
        """For each stream, the spans of it that are held out, in order."""
        blocks = [(n, at) for n, own in enumerate(streams) for at in range(0, len(own), _BLOCK)]
        copies: list[list[Span]] = [[] for _ in streams]
        counts = np.zeros(len(self._every_line), np.int64)
        rare: list[tuple[int, np.ndarray]] = []
        for (index, _), found in zip(blocks, self._searched(streams, blocks), strict=True):
            copies[index] += found.copies
            np.add.at(counts, found.lines["which"], 1)
            rare.append((index, found.lines[counts[found.lines["which"]] <= RARE]))

        is_copied = np.zeros(len(counts), bool)
        for hashes, sizes, total in self._lines:
            own = np.searchsorted(self._every_line, hashes)
            is_rare = (counts[own] > 0) & (counts[own] <= RARE)
            if sizes[is_rare].sum() >= COPIED_SHARE * total:
                is_copied[own[is_rare]] = True
        for index, lines in rare:
            copied = lines[is_copied[lines["which"]]]
            copies[index] += _spans(copied["start"], copied["stop"])
        return list(map(merged, copies))

    def _blocks(self, stream: TokenStream) -> Iterator[_Block]:
        return (_Block(stream, start, self._vocabulary) for start in range(0, len(stream), _BLOCK))

    def _index(self, block: _Block, offset: int) -> tuple[np.ndarray, Hashes, Hashes, Places]:
        """Its stretches, its short documents, and its short lines with their lengths."""
        before = block.bytes_before
        passages = np.searchsorted(before, np.arange(0, before[-1], PASSAGE_BYTES // 2))
        passages = passages[block.owns(passages) & (passages < len(block.tokens))]
        documents, lines = block.documents(), block.lines()
        stretches = [
            block.stretches(*documents, DOCUMENT_BYTES, offset),
            block.stretches(*lines, PARAGRAPH_BYTES, offset),
            block.stretches(passages, block.document_around(passages)[1], PASSAGE_BYTES, offset),
        ]
        # A short document among much longer ones is a heading, all the more so if it recurs.
        sizes = before[documents[1]] - before[documents[0]]
        usual = (sizes**2).sum() / max(sizes.sum(), 1)
        hashes = block.hashes(*documents)
        _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        least = np.where(counts[which] > 1, usual / 2, usual / 4)
        rows = hashes[sizes >= np.minimum(least, DOCUMENT_BYTES)]
        is_line = before[lines[1]] - before[lines[0]] >= LINE_BYTES
        starts, stops = lines[0][is_line], lines[1][is_line]
        return np.concatenate(stretches), rows, block.hashes(starts, stops), stops - starts

    def _searched(
        self, streams: Sequence[TokenStream], blocks: Sequence[tuple[int, int]]
    ) -> Iterator[_Found]:
        def search(place: tuple[int, int]) -> _Found:
            return self._search(_Block(streams[place[0]], place[1], self._vocabulary))

        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            label, found = "Looking for held-out text", pool.map(search, blocks)
            yield from tqdm(found, label, len(blocks), delay=2, leave=False, disable=None)
        finally:
            pool.shutdown(cancel_futures=True)  # so that an interruption need not wait for them all

    def _search(self, block: _Block) -> _Found:
        starts, stops = block.documents()
        is_held = _lookup(self._documents, block.hashes(starts, stops)) >= 0
        copies = [*_spans(*block.document_around(starts[is_held])), *self._extended(block)]
        starts, stops = block.lines()
        hashes = block.hashes(starts, stops)
        is_asked = _lookup(self._questions, hashes) >= 0
        copies += _spans(starts[is_asked], stops[is_asked])
        copies = [_with_its_end(block, *span) for span in merged(copies)]

        which = _lookup(self._every_line, hashes)
        lines = np.rec.fromarrays([which, block.offset + starts, block.offset + stops], _LINE)
        return _Found([(block.offset + a, block.offset + b) for a, b in copies], lines[which >= 0])

    def _matches(self, block: _Block) -> tuple[Places, np.ndarray]:
        """Where each stretch that the block has starts, in order, and that stretch."""
        openings = block.openings()
        starts = np.flatnonzero(self._filter[_bucket(openings)])
        starts = starts[block.owns(starts)]
        shapes, ends = (self._openings.searchsorted(openings[starts], s) for s in ("left", "right"))
        places, found = [starts[:0]], [starts[:0]]
        # Stretches of several lengths may open alike, and each round tries one more of them.
        while (is_left := shapes < ends).any():
            starts, shapes, ends = starts[is_left], shapes[is_left], ends[is_left]
            stops = np.minimum(starts + self._lengths[shapes], len(block.tokens))
            which = _lookup(self._hashes, block.hashes(starts, stops))
            places.append(starts[which >= 0])
            found.append(which[which >= 0])
            shapes = shapes + 1
        order = np.argsort(np.concatenate(places), kind="stable")
        return np.concatenate(places)[order], self._long[np.concatenate(found)[order]]

    def _extended(self, block: _Block) -> Iterator[Span]:
        starts, stretches = self._matches(block)
        if not len(starts):
            return
        stops = starts + stretches["length"]
        opens, closes = block.document_around(starts)
        gaps = np.flatnonzero(starts[1:] > np.maximum.accumulate(stops)[:-1]) + 1
        for first, after in zip([0, *gaps], [*gaps, len(starts)], strict=True):
            last = first + int(stops[first:after].argmax())
            start, stop = int(starts[first]), int(stops[last])
            if (place := int(stretches["place"][first])) != _QUESTION:
                held = self._text.read(max(place - PASSAGE_BYTES, 0), place)
                start -= common_length(block.tokens[opens[first] : start][::-1], held[::-1])
            if (place := int(stretches["place"][last])) != _QUESTION:
                place += int(stretches["length"][last])
                held = self._text.read(place, place + PASSAGE_BYTES)
                stop += common_length(block.tokens[stop : closes[last]], held)
            # A document that is little more than a question holds its answer too.
            has_question = _QUESTION in stretches["place"][first:after]
            if has_question and closes[last] - opens[first] <= min(16 * (stop - start), _MARGIN):
                start, stop = int(opens[first]), int(closes[last])
            yield start, stop


def _spans(starts: Places, stops: Places) -> list[Span]:
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _with_its_end(block: _Block, start: int, stop: int) -> Span:
    """Its start tokens and end-of-text go with a whole document, and stay with what is left."""
    end, starts = block.vocabulary.end, block.vocabulary.starts
    while start < stop and block.tokens[start] in starts:
        start += 1
    opening = start
    while opening and block.tokens[opening - 1] in starts:
        opening -= 1
    is_whole = (opening == 0 or block.tokens[opening - 1] == end) and end in block.tokens[stop:][:1]
    return (opening, stop + 1) if is_whole else (start, stop)


def _lookup(known: Hashes, hashes: Hashes) -> Places:
    """The place of each among the sorted `known`, or -1."""
    if not len(known):
        return np.full(len(hashes), -1)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.where(known[places] == hashes, places, -1)


def _bucket(hashes: Hashes) -> Places:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


@functools.cache
def _powers(bits: int) -> tuple[UInt64[np.ndarray, " tokens"], UInt64[np.ndarray, " tokens"]]:
    """The base to the powers i + 2 and -(i + 1), so that every token reaches the highest bits."""
    powers, inverses = (
        np.cumprod(np.full((1 << bits) + 1, base, np.uint64))
        for base in (_BASE, pow(_BASE, -1, 1 << 64))
    )
    return powers[1:], inverses
