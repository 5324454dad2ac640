"""Where a run's text comes from, and how it is read."""

import math
import os
from dataclasses import dataclass
from numbers import Real

from loopjax.data.formats import LEGACY
from loopjax.data.options import require_format
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import split_names
from loopjax.errors import require


@dataclass(frozen=True)
class DataConfig:
    """Sources are files, FOLDER[@SPLIT], globs, prepared folders, .bin files or `tfds:NAME`."""

    train: str | tuple[str, ...] = ""  # Empty: Python's own documentation and source.
    weights: tuple[float, ...] = ()  # One for each source. Empty: read them end to end.
    valid: str | tuple[str, ...] = ""  # Empty: hold out the end of the training text.
    tokenizer: str = ""  # Empty: that of a prepared folder, or else bytes.
    field: str = "text"
    separator: str = ""
    mask_documents: bool = False
    valid_tokens: int = 0  # 0: all of them.
    format: str = ""  # Empty: each file's suffix says.
    special_tokens: bool = False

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
        for key in ("tokenizer", "field", "separator", "format"):
            value = getattr(self, key)
            require(isinstance(value, str), f"data.{key} must be a string, not {value!r}.")
        require(self.field, "data.field must name the field that holds the text.")
        if self.format != LEGACY:
            require_format(self.format)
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
