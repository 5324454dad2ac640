"""Perplexity and bits per byte of any text, which is read no further than a limit needs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from loopjax.data.config import DataConfig
from loopjax.data.documents import Piece, read_pieces, report_skipped, whole_documents
from loopjax.data.scored import scored_texts
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation.benchmarks.metrics import Estimate, exponential, ratio
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.windows import Window, document_windows

# Cutting a text can change its last few tokens, so this many more are read than are scored.
SPARE_TOKENS = 256
USUAL_CHARACTERS_A_TOKEN = 4


class TextTask:
    def __init__(self, path: str, limit: int | None, data: DataConfig) -> None:
        """A file that cannot be read is refused here, before any model is loaded."""
        self._fields = scored_texts(path, data)
        self._limit, self._separator = limit, data.separator
        if limit is None:
            skipped = Counter[str]()
            self._whole = list(whole_documents(self.pieces(skipped)))
            report_skipped(skipped)
        else:
            next(self.pieces())

    def pieces(self, skipped: Counter[str] | None = None) -> Iterator[Piece]:
        """All of the text, whatever the limit."""
        for source, field in self._fields:
            yield from read_pieces([source], field, self._separator, skipped)

    def documents(self, tokenizer: Tokenizer, length: int) -> list[str]:
        """Enough for `limit` windows of `length`. The last may be cut, well past those windows."""
        if self._limit is None:
            return self._whole
        documents, text, windows, size = list[str](), "", self._limit, 0
        for piece in self.pieces():
            text, wanted = text + piece.text, windows * length + SPARE_TOKENS
            size = max(size, USUAL_CHARACTERS_A_TOKEN * wanted)
            while size < len(text):
                if len(tokenizer.encode(text[:size])) >= wanted:
                    return [*documents, text[:size]]
                size *= 2
            if piece.ends_document:
                documents.append(text)
                windows -= math.ceil(len(tokenizer.encode(text)) / length)
                text, size = "", 0
                if windows <= 0:
                    break
        return documents


def text_windows(
    scorer: Scorer, documents: Sequence[str], limit: int | None
) -> tuple[list[Window], Float[np.ndarray, " windows"]]:
    """The first `limit` windows, and the bytes that each scores."""
    windows, sizes = [], []
    by_document = document_windows(scorer.tokenizer, documents, scorer.length)
    for document, parts in zip(documents, by_document, strict=True):
        own = [scorer.tokenizer.token_bytes[part.tokens[-part.scored :]].sum() for part in parts]
        if own:  # The total is the text's own size, even if the tokenizer normalises it.
            own[-1] += len(document.encode()) - sum(own)
        windows += parts
        sizes += own
    return windows[:limit], np.array(sizes[:limit], np.float64)


def measure_text(
    scorer: Scorer, documents: Sequence[str], limit: int | None
) -> tuple[list[dict[str, Estimate]], int]:
    """The metrics at each of the scorer's depths over the first `limit` windows, and how many."""
    windows, sizes = text_windows(scorer, documents, limit)
    tokens = np.array([window.scored for window in windows], np.float64)
    scores = scorer.sums([[window] for window in windows], "text")
    metrics = [
        {
            "perplexity": exponential(*ratio(nats, tokens)),
            "bits_per_byte": ratio(nats, sizes * math.log(2)),
            **scores.mean_depths(at),
        }
        for at, nats in enumerate(-scores.log_probability)
    ]
    return metrics, len(windows)
