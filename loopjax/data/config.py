"""Where a run's text comes from, and how it is read."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from loopjax.data.formats import require_format
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import split_names
from loopjax.errors import UserError, require
from loopjax.settings import Settings

Weights = tuple[NonNegativeFloat, ...]


@dataclass(frozen=True)
class DataConfig(Settings):
    """Where a run's text comes from, and how it is read.

    Args:
        train: Sources, separated by commas or as a tuple. By default it is Python's own
            documentation and standard library.
        weights: Each source's share of the sequences, such as (0.7, 0.3). Without them, sources are
            read end to end.
        later_weights: Pairs of a step and the weights that hold after it, such as
            `((1000, (0.2, 0.8)),)`. A weight may be 0 in some of them.
        answers: Prompts and answers, or chats, to mix with the text. Together they are one more
            source, and take the last of the weights.
        valid: Sources, whose text is never trained on. Without them, the last 5% of each source's
            training tokens is held out, up to 1,048,576.
        valid_tokens: Validation reads only so many tokens, from the start of each of its sources.
            0 means all.
        tokenizer: `bytes`, `bpe:SIZE`, a path or a hub name. By default it is that of a prepared
            folder, or else `bytes`.
        format: `text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow` or `bin`, where the suffix
            does not say. The first five leave Parquet, Arrow and `.bin` files as they are.
        field: The field or column that holds the text.
        separator: Divides a text file into documents, and is dropped. The escapes for a line feed
            and a tab are understood.
        mask_documents: Keeps attention within each document, and restarts positions there.
        special_tokens: Whether special tokens are read out of the documents.
        date: What a chat template that writes the date takes for the present, such as
            `2025-03-01`. By default it is when the run began.
        first_step, places: Where a branch takes up its trunk's text: the step, and for each source
            the number of its shuffle and of the rows already read. `loopjax branch` sets them.
    """

    section = "data"

    train: str | tuple[str, ...] = ""
    weights: Weights = ()
    valid: str | tuple[str, ...] = ""
    tokenizer: str = ""
    field: str = "text"
    separator: str = ""
    mask_documents: bool = False
    valid_tokens: NonNegativeInt = 0
    format: str = ""
    special_tokens: bool = False
    date: str = ""
    later_weights: tuple[tuple[NonNegativeInt, Weights], ...] = ()
    answers: str | tuple[str, ...] = ""
    first_step: NonNegativeInt = 0
    places: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()

    @property
    def phases(self) -> list[tuple[int, Weights]]:
        """Each step after which other weights hold. Sources that have none are one source."""
        return [(self.first_step, self.weights or (1,)), *self.later_weights]

    @property
    def mean_shares(self) -> list[float]:
        """Of each source, over the phases. Validation weighs the sources by these."""
        shares = [np.divide(weights, sum(weights)) for _, weights in self.phases]
        return np.mean(shares, 0).tolist()

    def of_text(self) -> "DataConfig":
        """Without the answers, and with one weight for each source."""
        if not (self.later_weights or self.answers):
            return self
        weights = self.mean_shares[: len(split_names(self.train))]
        return replace(self, weights=tuple(weights), later_weights=(), answers="", places=())

    def check(self) -> None:
        require(self.field, "data.field must name the field that holds the text.")
        require_format(self.format)
        try:
            datetime.fromisoformat(self.date or "2025-03-01")
        except ValueError:
            raise UserError(
                f"data.date must be a date such as 2025-03-01, not {self.date!r}."
            ) from None
        bpe_size(self.tokenizer, key="data.tokenizer")
        self._check_mixture()

    def _check_mixture(self) -> None:
        sources = len(split_names(self.train)) + bool(self.answers)
        what = "each source of data.train" + ", and one for data.answers" * bool(self.answers)
        is_needed = self.weights or self.later_weights or self.answers
        given = [("weights", self.weights), *(("later_weights", x) for _, x in self.later_weights)]
        for key, weights in given if is_needed else ():
            require(
                len(weights) == sources,
                f"data.{key} needs one weight for {what}. It lists {len(weights)} for {sources} "
                f"source(s). Make it a list of {sources} weight(s).",
            )
            require(any(weights), f"data.{key} needs a weight that is greater than 0.")
        require(
            all(self.mean_shares),
            "One of the data sources has a weight of 0 for the whole run, so it would never be "
            "read. Give that source a weight that is greater than 0, or remove the source.",
        )
        steps = [step for step, _ in self.phases]
        require(
            steps == sorted(set(steps)),
            "The steps of data.later_weights must rise, and the first must be greater than "
            f"{self.first_step}.",
        )
        require(
            len(self.places) in (0, len(self.weights) or 1),
            "data.places needs a pair for each source. Do not set it yourself: `loopjax branch` "
            "sets it.",
        )
