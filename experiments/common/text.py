"""A run's own validation text, and what a guesser that reads none of it scores there."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy.special import entr

from loopjax.config.run import parse_config
from loopjax.data.scored import read_scored
from loopjax.model.network import Batch
from loopjax.model.transformer import LoopedTransformer
from loopjax.report.results import Row
from loopjax.studies.definition import Run
from loopjax.tasks.text import TextData


def text_of(model: LoopedTransformer, run: Run) -> TextData:
    config = parse_config(run.config)
    return TextData(
        config.data,
        length=config.train.length or model.config.context,
        batch_size=config.train.batch_size // config.train.micro_batches,
        seed=config.seed,
        cache=run.folder / "data",
        tokenizer=model.tokenizer,
        scored=read_scored(config.eval.tasks, config.data),
        for_search=config.train.for_search,
    )


def validation_batches(
    model: LoopedTransformer, run: Run, tokens: int | None = None
) -> Iterator[Batch]:
    """All of them, weighted as for `valid/loss`, or the first that together hold `tokens`."""
    text = text_of(model, run)
    count = None if tokens is None else math.ceil(tokens / text.batch_size / text.length)
    return itertools.islice(text.validation_batches(text.batch_size), count)


def guess_loss(model: LoopedTransformer, run: Run) -> float:
    return math.log(next(guess_rows(model, run))["value"])


def guess_rows(model: LoopedTransformer, run: Run) -> Iterator[Row]:
    """No guess that ignores the context beats the validation text's own token frequencies."""
    counts, size = np.zeros(model.config.vocab_size), 0.0
    for batch in validation_batches(model, run):
        counts += np.bincount(batch["targets"].ravel(), batch["weights"].ravel(), len(counts))
        size += float(batch["bytes"].sum())
    loss = entr(counts / counts.sum()).sum()
    yield {"metric": "guess_perplexity", "value": math.exp(loss)}
    yield {"metric": "guess_bits_per_byte", "value": loss * counts.sum() / size / math.log(2)}
