"""Divides a run's tokens into those that are trained on and those that are scored."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from loopjax.data.copies import LINE_BYTES, CopyFinder
from loopjax.data.corpus import Corpus, CorpusCache
from loopjax.data.sources import FEW_FILES
from loopjax.data.store import Tokens
from loopjax.data.stream import Span, TokenStream, merged, size_of, without
from loopjax.data.tokenizer import Tokenizer

# Of the training data, where there is no `data.valid`.
HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_TOKENS = 1 << 20
_PHRASE_TOKENS = 256


class Part(NamedTuple):
    """Tokens of one source, as spans of a corpus."""

    source: int
    corpus: int
    spans: list[Span]


class Tail(NamedTuple):
    """The end of a part. It stands for `share` tokens, of which it may hold fewer."""

    part: Part
    share: int


@dataclass(frozen=True)
class Division:
    """What is left to train on, and the last ends that were held out."""

    corpora: Sequence[Corpus]
    parts: list[Part]
    tails: Sequence[Tail] = ()
    copies: Sequence[Span] = ()

    @classmethod
    def whole(cls, corpora: Sequence[Corpus]) -> "Division":
        """A source is one part, unless the last of its few files would be held out whole."""
        parts: list[Part] = []
        sources = [(index, own) for index, corpus in enumerate(corpora) for own in corpus.sources]
        for source, (corpus, (start, files)) in enumerate(sources):
            by_file = len(files) <= FEW_FILES and files[-1] <= _share(sum(files))
            edges = accumulate(files if by_file else [sum(files)], initial=start)
            parts += (Part(source, corpus, [span]) for span in pairwise(edges))
        return cls(corpora, parts)

    def kept(self, corpus: int) -> list[Span]:
        return merged([span for part in self.parts if part.corpus == corpus for span in part.spans])

    def stream(self, part: Part) -> TokenStream:
        return self.corpora[part.corpus].stream.take(part.spans)

    def holding_out(self) -> "Division":
        """Without the end of each part."""
        parts, tails = [], []
        for part in self.parts:
            # Thousands of shards, named one by one, share a limit.
            sharing = sum(other.corpus == part.corpus for other in self.parts)
            most = MOST_HELD_OUT_TOKENS * FEW_FILES // max(sharing, FEW_FILES)
            total = size_of(part.spans)
            share = min(_share(total), total // 2)
            tail = _last(part.spans, min(share, most))
            parts.append(part._replace(spans=without(part.spans, tail)))
            tails.append(Tail(part._replace(spans=tail), share))
        return replace(self, parts=parts, tails=tails)

    def without_copies(
        self,
        cache: CorpusCache,
        tokenizer: Tokenizer,
        scored: Sequence[Corpus] = (),
        questions: Sequence[str] = (),
    ) -> "Division":
        """Without whatever else holds the text of its tails, of `scored` or of `questions`."""
        places = [(part.corpus, span) for part in self.parts for span in part.spans]

        def search() -> list[list[Span]]:
            texts = [text for corpus in scored for text in corpus.by_source()]
            whole = list(tokenizer.encode_arrays(_spellings(questions)))
            for tail, _ in self.tails:
                if tail.spans and not self._is_one_phrase(tail):
                    texts.append(self.stream(tail))
                    whole += self._cut_document(tail, tokenizer)
            streams = [self.corpora[index].stream.slice(*span) for index, span in places]
            found = CopyFinder(texts, whole, tokenizer).copies_in(streams)
            copies: list[list[Span]] = [[] for _ in self.corpora]
            for (index, (offset, _)), spans in zip(places, found, strict=True):
                copies[index] += [(offset + start, offset + stop) for start, stop in spans]
            return copies

        content = [[corpus.digests, corpus.sources] for corpus in (*self.corpora, *scored)]
        asked = hashlib.sha256(repr(list(questions)).encode()).hexdigest()
        key = [content, places, self.tails, asked, tokenizer.fingerprint]
        copies = cache.copies(key, search)
        parts = [p._replace(spans=without(p.spans, copies[p.corpus])) for p in self.parts]
        every = [*self.copies, *(span for own in copies for span in own)]
        return replace(self, parts=parts, copies=every)

    def _is_one_phrase(self, tail: Part) -> bool:
        """Whether its source ends with one short phrase, over and over, which merely recurs."""
        # Without end-of-text, and the token before it, which may be a space that no word follows.
        corpus, stop = self.corpora[tail.corpus], tail.spans[-1][1] - 2
        opening = max(start for start, _ in corpus.sources if start <= stop)
        # A small file may be all phrase, so the text just before the tail is tried alone, too.
        for reach in (4 * _PHRASE_TOKENS, 4 * size_of(tail.spans)):
            start = min(max(stop - reach, opening), tail.spans[0][0])
            ids = corpus.stream.read(start, stop)
            periods = range(1, min(_PHRASE_TOKENS, len(ids) // 4) + 1)
            if any(np.array_equal(ids[period:], ids[:-period]) for period in periods):
                return True
        return False

    def _cut_document(self, tail: Part, tokenizer: Tokenizer) -> list[Tokens]:
        """The short document in which the tail begins, whose end alone may be too short to tell."""
        cut = tail.spans[0][0]
        start = max(cut - _PHRASE_TOKENS, 0)
        ids = self.corpora[tail.corpus].stream.read(start, cut + _PHRASE_TOKENS)
        ends = np.flatnonzero(ids == tokenizer.end_of_text)
        before, after = ends[ends < cut - start], ends[ends >= cut - start]
        is_cut = len(before) and len(after) and after[0] > cut - start > before[-1] + 1
        document = ids[before[-1] + 1 : after[0]] if is_cut else ids[:0]
        return [document] if tokenizer.token_bytes[document].sum() >= LINE_BYTES else []


def _share(total: int) -> int:
    # At least two, as the last is end-of-text and stands for no bytes.
    return max(math.ceil(total * HELD_OUT_SHARE), 2)


def _last(spans: Sequence[Span], count: int) -> list[Span]:
    last = []
    for start, stop in reversed(spans):
        if taken := min(count, stop - start):
            last.append((stop - taken, stop))
            count -= taken
    return last[::-1]


def _spellings(questions: Sequence[str]) -> list[str]:
    """A space before a question, or a line break after its last mark, may change its tokens."""
    bare = [question.rstrip("?.!:") for question in questions]
    return list(dict.fromkeys([*questions, *bare, *(f" {question}" for question in bare)]))
