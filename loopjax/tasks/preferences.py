"""Batches of packed pairs: a chosen answer, and a rejected one to the same prompt."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loopjax.data.examples import Example
from loopjax.data.pairs import read_pairs
from loopjax.data.sources import Source
from loopjax.data.turns import Marked, Marker
from loopjax.errors import require
from loopjax.tasks.answer_examples import Entry, Reading, RunExamples
from loopjax.tasks.answers import AnswerData, answer_tokens, capped, digest, packed
from loopjax.tasks.mixture import Mixture

logger = logging.getLogger("loopjax")

# Each array of a batch has a twin under this prefix. A pair has the same row and segment in both.
REJECTED = "rejected_"


class Pair(NamedTuple):
    chosen: Marked
    rejected: Marked


class PairReading(Reading):
    def examples(
        self, files: Iterable[Source], fields: str, left_out: set[str]
    ) -> Iterator[Example]:
        return read_pairs(files, fields, left_out, self.marker.has_template)

    def sequences(self, example: Example) -> list[Marked]:
        assert example.rejected
        sequences = [*self.marker.marked(example), *self.marker.marked(example.rejected)]
        require(
            len(sequences) == 2,
            f"{example.place}: an answer has several turns, which this model cannot read as one "
            "sequence. Keep one turn after the prompt.",
        )
        return sequences


class PreferenceData(AnswerData):
    """The chosen answers have a batch's usual names, so they are validated as any answers are."""

    _needs = (
        "task.kind='preferences' needs data.train: rows with `prompt`, `chosen` and `rejected`."
    )

    def _reading(self, marker: Marker) -> Reading:
        return PairReading(marker)

    def _arrange(self, examples: RunExamples) -> None:
        train = _pairs(examples.train_entries)
        kept = capped([_chosen(own) for own in examples.valid_entries], self.config.valid_tokens)
        valid = [
            _pairs(entries[: len(first)])
            for entries, first in zip(examples.valid_entries, kept, strict=True)
        ]
        self.fingerprint = digest([side for pair in train for side in pair])
        self.valid_fingerprint = digest([side for own in valid for pair in own for side in pair])
        order = np.random.default_rng(self.seed).permutation(len(train))
        self._rows = packed([train[n] for n in order], self.length, _room)
        self._valid = [packed(own, self.length, _room) for own in valid]
        shares = [answer_tokens(_chosen(own)) for own in examples.valid_entries]
        counts, rows = list(map(answer_tokens, kept)), list(map(len, self._valid))
        self._mixture = Mixture(examples.valid_names, shares, counts, rows)
        logger.info(
            f"{len(train):,} pairs fill {len(self._rows):,} rows: "
            f"{len(self._rows) / self.batch_size:,.1f} steps an epoch."
        )

    def _as_batch(self, rows: Sequence[list[Pair]], size: int) -> dict[str, np.ndarray]:
        good = [[pair.chosen for pair in row] for row in rows]
        bad = [[pair.rejected for pair in row] for row in rows]
        chosen, rejected = super()._as_batch(good, size), super()._as_batch(bad, size)
        return chosen | {REJECTED + name: array for name, array in rejected.items()}


def _pairs(entries: Sequence[Entry]) -> list[Pair]:
    return [Pair(*entry.sequences) for entry in entries]


def _chosen(entries: Sequence[Entry]) -> list[Marked]:
    return [pair.chosen for pair in _pairs(entries)]


def _room(pair: Pair) -> int:
    return max(len(side.ids) for side in pair) - 1
