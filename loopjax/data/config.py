"""Where a run's text comes from, and how it is read."""

import math
import os
from dataclasses import dataclass
from datetime import datetime
from numbers import Real

from loopjax.data.formats import require_format
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import split_names
from loopjax.errors import UserError, require


@dataclass(frozen=True)
class DataConfig:
    """Where a run's text comes from, and how it is read.

    Args:
        train: Sources, separated by commas or as a tuple. By default it is Python's own
            documentation and standard library.
        weights: Each source's share of the sequences, such as (0.7, 0.3). Without them, sources are
            read end to end.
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
    """

    train: str | tuple[str, ...] = ""
    weights: tuple[float, ...] = ()
    valid: str | tuple[str, ...] = ""
    tokenizer: str = ""
    field: str = "text"
    separator: str = ""
    mask_documents: bool = False
    valid_tokens: int = 0
    format: str = ""
    special_tokens: bool = False
    date: str = ""

    def __post_init__(self) -> None:
        for key in ("train", "valid", "weights"):
            if isinstance(getattr(self, key), list):  # As JSON returns a tuple.
                object.__setattr__(self, key, tuple(getattr(self, key)))
        for key in ("train", "valid"):
            value = getattr(self, key)
            names = value if isinstance(value, tuple) else (value,)
            require(
                all(isinstance(name, str | os.PathLike) for name in names),
                f"data.{key} must be a path or several, not {value!r}.",
            )
        for key in ("tokenizer", "field", "separator", "format", "date"):
            value = getattr(self, key)
            require(isinstance(value, str), f"data.{key} must be a string, not {value!r}.")
        require(self.field, "data.field must name the field that holds the text.")
        require_format(self.format)
        try:
            datetime.fromisoformat(self.date or "2025-03-01")
        except ValueError:
            raise UserError(f"data.date must be as 2025-03-01, not {self.date!r}.") from None
        bpe_size(self.tokenizer, key="data.tokenizer")
        require(
            isinstance(self.weights, tuple)
            and all(isinstance(w, Real) and 0 < float(w) < math.inf for w in self.weights),
            f"data.weights must be positive numbers, such as (0.7, 0.3), not {self.weights!r}.",
        )
        sources = len(split_names(self.train))
        require(
            len(self.weights) in (0, sources),
            f"data.weights needs one weight for each source of data.train: "
            f"it has {len(self.weights)} for {sources}.",
        )
        for key in ("mask_documents", "special_tokens"):
            value = getattr(self, key)
            require(isinstance(value, bool), f"data.{key} must be True or False, not {value!r}.")
        require(
            isinstance(self.valid_tokens, int) and self.valid_tokens >= 0,
            f"data.valid_tokens must be a count, or 0 for all, not {self.valid_tokens!r}.",
        )
