"""The text from which `bpe:SIZE` learns: the start of each corpus, but for what is held out."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from loopjax.data.bpe import END_OF_TEXT, byte_level_spec, learn_merges
from loopjax.data.documents import TextOptions, read_pieces
from loopjax.data.sources import FEW_FILES, Source
from loopjax.data.stream import Span, TokenStream, merged, without
from loopjax.data.tokenizer import Tokenizer

logger = logging.getLogger("loopjax")

BPE_SAMPLE_CHARACTERS = 16_000_000
# Of the bytes: twice the share of the tokens that a run holds out.
UNSEEN_SHARE = 0.1


class Sample:
    """The first documents of a corpus, and the spans of their bytes that are `hidden`."""

    def __init__(self, sources: Sequence[Source], options: TextOptions, share: float = 1) -> None:
        self.hidden: list[Span] = []
        self._documents: list[bytes] = []
        # The bytes before each file, within the sample, and in all that was read.
        self._files, self._size, self._read = list[int](), 0, 0
        wanted = int(BPE_SAMPLE_CHARACTERS * share)
        # Reading on a little tells whether the corpus ends so soon that its end is in the sample.
        enough = wanted / (1 - UNSEEN_SHARE)
        document, characters = list[str](), 0
        for source in sources:
            self._files.append(self._read)
            for text, ends_document in read_pieces([source], options.field, options.separator):
                document.append(text[: max(wanted - characters, 0)])
                self._read += len(text[len(document[-1]) :].encode())
                characters += len(text)
                if ends_document or characters >= enough:
                    self._add("".join(document), options.special_tokens)
                    document = []
                if characters >= enough:
                    return

    def hide_ends(self) -> None:
        """Those that a run without `data.valid` holds out."""
        files = list(pairwise([*self._files, self._read]))
        by_file = len(files) <= FEW_FILES and files[-1][0] >= (1 - UNSEEN_SHARE) * self._read
        spans = [(0, self._read), *(files if by_file else ())]
        self.hidden = merged([(b - int(UNSEEN_SHARE * (b - a)), b) for a, b in spans])

    def hide_all_but(self, kept: Sequence[Span], stream: TokenStream, tokenizer: Tokenizer) -> bool:
        """Given the corpus as tokens. Returns whether any of the others had been in view."""
        ids = stream.read(0, self._size + len(self._documents))
        before = np.minimum(np.append(0, np.cumsum(tokenizer.token_bytes[ids])), self._size)
        held = without([(0, len(ids))], kept)
        if not without([(before[start], before[stop]) for start, stop in held], self.hidden):
            return False
        is_edge = np.append(True, ids == tokenizer.end_of_text)
        for start, stop in held:
            # Within a document, the next tokenizer will cut a little elsewhere.
            margin = 16 + (before[stop] - before[start]) // 8
            first = before[start] - (0 if is_edge[start] else margin)
            self.hidden.append((first, before[stop] + (0 if is_edge[stop] else margin)))
        self.hidden = merged(self.hidden)
        return True

    def texts(self) -> Iterator[str]:
        start = 0
        for document in self._documents:
            for a, b in without([(start, start + len(document))], self.hidden):
                yield document[a - start : b - start].decode(errors="ignore")
            start += len(document)

    def _add(self, text: str, special_tokens: bool) -> None:
        for part in text.split(END_OF_TEXT) if special_tokens else [text]:
            self._documents.append(part.encode())
            self._size += len(self._documents[-1])
            self._read += len(self._documents[-1])


def learn_tokenizer(samples: Sequence[Sample], size: int) -> Tokenizer:
    logger.info("Training a BPE tokenizer of %s tokens.", f"{size:,}")
    texts = (text for sample in samples for text in sample.texts())
    tokenizer = Tokenizer(byte_level_spec(learn_merges(texts, size)))
    if tokenizer.vocab_size < size:
        logger.info("The text has only enough pairs for %s tokens.", f"{tokenizer.vocab_size:,}")
    return tokenizer
