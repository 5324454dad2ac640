"""Text mixed with prompts and answers. The answers are the last source, and fill whole rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopjax.data.config import DataConfig
from loopjax.storage.formats import json_digest
from loopjax.tasks.answers import AnswerData
from loopjax.tasks.mixture import SOURCE
from loopjax.tasks.order import Place, SourceId
from loopjax.tasks.task import Rows
from loopjax.tasks.text import TextData

TEXT, ANSWERS = f"{SOURCE}text", f"{SOURCE}answers"


class TextAndAnswers(TextData):
    def __init__(self, config: DataConfig, *, drops_long: bool, **options: Any) -> None:
        """With `drops_long`, an example that is longer than a row is left out, and not refused."""
        super().__init__(config, **options)
        kept = {key: getattr(config, key) for key in ("valid_tokens", "date")}
        self.answers = AnswerData(
            DataConfig(train=config.answers, **kept),
            length=self.length,
            batch_size=1,
            seed=self.seed,
            context=None if drops_long else self.length,
            tokenizer=self.tokenizer,
            **{key: options[key] for key in ("scored", "for_search") if key in options},
        )
        self.config = dataclasses.replace(config, date=self.answers.config.date)
        self.tokenizer = self.answers.tokenizer
        own = self.answers.fingerprint
        self.fingerprint = json_digest([self.fingerprint, own])
        self.valid_fingerprint = json_digest(
            [self.valid_fingerprint, self.answers.valid_fingerprint]
        )

    def source_ids(self) -> list[SourceId]:
        own = self.answers.fingerprint
        return [*super().source_ids(), SourceId(frozenset([own]), own)]

    def rows_at(self, places: Sequence[Place]) -> Rows:
        of_answers = np.array([place.source == len(self._streams) for place in places])
        # A row of text stands in for each row of answers, until that replaces it.
        batch = super().rows_at(
            [Place(0, 0) if x else p for x, p in zip(of_answers, places, strict=True)]
        )
        shape = batch["inputs"].shape
        batch["segments"] = 1 + batch.get("segments", np.zeros(shape, np.int32))  # 0 is padding
        batch.setdefault(
            "positions", np.tile(np.arange(self.length, dtype=np.int32), (shape[0], 1))
        )
        for row in np.flatnonzero(of_answers).tolist():
            for name, [values] in self.answers.batch(places[row].row).items():
                batch[name][row] = values
        return batch

    def validation_batches(self, batch_size: int) -> Iterator[Rows]:
        """The answers have their mean share of the rows as their share of the loss."""
        every, none = np.ones(batch_size, bool), np.zeros(batch_size, bool)
        weight, marks = 0.0, {}
        for batch in super().validation_batches(batch_size):
            marks = {name: x for name, x in batch.items() if name.startswith(SOURCE)} or {
                TEXT: every
            }
            weight += batch["weights"].sum()
            yield batch | marks | {ANSWERS: none}
        batches = list(self.answers.validation_batches(batch_size))
        share = self.config.mean_shares[-1]
        own = sum(batch["weights"].sum() for batch in batches)
        for answers in batches:
            scale = np.float32(share / (1 - share) * weight / own)
            plain = {name: x for name, x in answers.items() if not name.startswith(SOURCE)}
            scaled = {name: scale * plain[name] for name in ("weights", "bytes")}
            yield plain | scaled | dict.fromkeys(marks, none) | {ANSWERS: every}
