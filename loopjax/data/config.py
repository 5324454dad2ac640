"""Where a run's text comes from, and how it is read."""

from dataclasses import dataclass
from datetime import datetime

from pydantic import NonNegativeInt, PositiveFloat

from loopjax.data.formats import require_format
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import split_names
from loopjax.errors import UserError, require
from loopjax.settings import Settings


@dataclass(frozen=True)
class DataConfig(Settings):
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

    section = "data"

    train: str | tuple[str, ...] = ""
    weights: tuple[PositiveFloat, ...] = ()
    valid: str | tuple[str, ...] = ""
    tokenizer: str = ""
    field: str = "text"
    separator: str = ""
    mask_documents: bool = False
    valid_tokens: NonNegativeInt = 0
    format: str = ""
    special_tokens: bool = False
    date: str = ""

    def check(self) -> None:
        require(self.field, "data.field must name the field that holds the text.")
        require_format(self.format)
        try:
            datetime.fromisoformat(self.date or "2025-03-01")
        except ValueError:
            raise UserError(f"data.date must be as 2025-03-01, not {self.date!r}.") from None
        bpe_size(self.tokenizer, key="data.tokenizer")
        sources = len(split_names(self.train))
        require(
            len(self.weights) in (0, sources),
            f"data.weights needs one weight for each source of data.train: "
            f"it has {len(self.weights)} for {sources}.",
        )
