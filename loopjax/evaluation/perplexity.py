"""Perplexity and bits per byte of any text."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from loopjax.evaluation.benchmarks.metrics import Estimate, depth_metrics, exponential, ratio
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.windows import Window, document_windows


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
    scorer: Scorer, documents: Sequence[str], limit: int | None, name: str
) -> tuple[list[dict[str, Estimate]], int]:
    """The metrics at each of the scorer's depths over the first `limit` windows, and how many."""
    windows, sizes = text_windows(scorer, documents, limit)
    tokens = np.array([window.scored for window in windows], np.float64)
    scores = scorer.sums([[window] for window in windows], name)
    metrics = [
        {
            "perplexity": exponential(*ratio(nats, tokens)),
            "bits_per_byte": ratio(nats, sizes * math.log(2)),
            **(depth_metrics(spent) if scorer.exit else {}),
        }
        for nats, spent in zip(-scores.log_probability, scores.spent, strict=True)
    ]
    return metrics, len(windows)
