"""Batches of packed text for a language model. A batch depends only on the seed and the step."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from loopjax.data.config import DataConfig
from loopjax.data.run_text import RunText
from loopjax.data.scored import NOTHING_SCORED, Scored
from loopjax.data.store import BucketTokens
from loopjax.data.stream import TokenStream, document_layout, size_of, with_starts
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import import_for, require
from loopjax.settings import Unread
from loopjax.storage.formats import json_digest
from loopjax.storage.paths import as_path, map_overlapping
from loopjax.tasks.mixture import Mixture, quotas
from loopjax.tasks.order import Order, Place, SourceId, rounded
from loopjax.tasks.task import Rows, Task

_PREFETCHED_BATCHES = 4
_ALL_ROWS = slice(None)

Chosen = slice | Int[np.ndarray, " rows"]


class TextData(Task):
    """Training and validation batches. Any fault in the data is raised on construction."""

    tokenizer: Tokenizer

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if not values["data.answers"]:
            yield ["data.date"], "on task.kind='text', which has no chat template"

    def __init__(
        self,
        config: DataConfig,
        *,
        length: int,
        batch_size: int,
        seed: int,
        cache: Path,
        tokenizer: Tokenizer | None = None,
        read_only: bool = False,
        scored: Scored = NOTHING_SCORED,
        for_search: bool = False,
    ) -> None:
        """Raw text is prepared in the folder `cache`. `tokenizer` overrides the config's.

        With `read_only`, nothing is written: `cache` is used as another host has just left it.
        What is `scored` beside validation is held out too. `for_search` holds out as usual, and
        then validates on the end of what is left.
        """
        require(length > 0 and batch_size > 0, "The length and the batch size must be positive.")
        require(seed >= 0, f"seed must not be negative, and is {seed}.")
        self.config, self.length, self.batch_size, self.seed = config, length, batch_size, seed

        text = RunText(config.of_text(), as_path(cache), tokenizer, read_only, scored, for_search)
        self.tokenizer = text.tokenizer
        self._streams: list[TokenStream] = []
        content = []
        for index, corpus in enumerate(text.division.corpora):
            kept = text.division.kept(index)
            self._require_enough(text, index)
            self._streams.append(corpus.stream.take(kept))
            is_one_start = len(kept) == 1 and kept[0][0] == 0
            content.append([corpus.digests, kept[0][1] if is_one_start else kept])
        self._corpora = list(zip(text.division.corpora, content, strict=True))
        self._start = text.start_tokens
        names, streams, shares = zip(*text.validation, strict=True)
        sizes = quotas(list(map(len, streams)), config.valid_tokens)
        self._valid = [stream.slice(0, size) for stream, size in zip(streams, sizes, strict=True)]
        if self.tokenizer.start_tokens:
            self._valid = [self._as_trained(stream) for stream in self._valid]
            held = (stream.read(0, len(stream)) for stream in self._valid)
            sizes = [int(np.isin(tokens, self._start, invert=True).sum()) for tokens in held]
        rows = [math.ceil(len(stream) / length) for stream in self._valid]
        self._mixture = Mixture(names, shares, sizes, rows)
        arrays = (array for stream in self._streams for array in stream.arrays)
        self._is_remote = any(isinstance(array, BucketTokens) for array in arrays)

        identity = [content, rounded(config.weights or (1,)), self.tokenizer.fingerprint]
        if config.later_weights or config.places:
            identity.append([[(n, rounded(x)) for n, x in config.phases], config.places])
        self.fingerprint = json_digest(identity + (self._start if config.mask_documents else []))
        self.valid_fingerprint = json_digest(
            [text.valid.digests, *self._start] if text.valid else []
        )

    def source_ids(self) -> list[SourceId]:
        return [SourceId(corpus.file_marks(), json_digest(own)) for corpus, own in self._corpora]

    def batch(self, step: int, rows: Chosen = _ALL_ROWS) -> Rows:
        """The batch of a step, counted from 0. `rows` is one host's part of it."""
        first = int(step) * self.batch_size
        indices = [first + row for row in np.arange(self.batch_size)[rows].tolist()]
        return self.rows_at([self.order[index] for index in indices])

    def rows_at(self, places: Sequence[Place]) -> Rows:
        windows, sources = np.empty((len(places), self.length + 1), np.int32), self._windows
        read_all: Any = map_overlapping if self._is_remote else map
        for row, window in enumerate(read_all(lambda at: sources[at.source][at.row], places)):
            windows[row] = window
        return self._as_batch(windows[:, :-1], windows[:, 1:])

    def batches(self, start: int, rows: Chosen = _ALL_ROWS) -> Iterator[Rows]:
        """The batches from step `start` on, without end, read ahead in the background."""
        grain = _grain()
        steps = grain.MapDataset.range(int(start), sys.maxsize)
        # A batch from a bucket is as slow as its slowest request, so several are under way at once.
        threads = _PREFETCHED_BATCHES if self._is_remote else 1
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=_PREFETCHED_BATCHES)
        return iter(steps.map(lambda step: self.batch(step, rows)).to_iter_dataset(options))

    def validation_batches(self, batch_size: int) -> Iterator[Rows]:
        """Each validation token is a target once. Start tokens and padding have weight 0."""
        done = [0] * len(self._valid)
        for sources in self._mixture.batches(batch_size):
            windows = np.zeros((3, batch_size, self.length), np.int32)
            for source in np.unique(sources):
                rows = np.flatnonzero(sources == source)
                windows[:, rows] = self._valid_rows(self._valid[source], done[source], len(rows))
                done[source] += len(rows)
            inputs, targets, is_scored = windows
            batch = self._as_batch(inputs, targets) | {"weights": is_scored.astype(np.float32)}
            batch = self._mixture.weighed(batch, sources)
            sizes = self.tokenizer.token_bytes[targets]
            yield batch | {"bytes": sizes.astype(np.float32) * batch["weights"]}

    def _as_trained(self, stream: TokenStream) -> TokenStream:
        """With start tokens just if training has them. The first row supplies the very first."""
        tokens = stream.read(0, len(stream))
        if not self._start:
            return TokenStream([tokens[~np.isin(tokens, self.tokenizer.start_tokens)]])
        tokens = with_starts(tokens, self._start, self.tokenizer.end_of_text)
        return TokenStream([tokens[1:] if self._start[0] in tokens[:1] else tokens])

    def _valid_rows(
        self, stream: TokenStream, first: int, count: int
    ) -> Int[np.ndarray, "3 rows length"]:
        """Their inputs, their targets, and which of those are not padding."""
        start, size = first * self.length, count * self.length
        first_input = self._start[0] if self._start else self.tokenizer.end_of_text or 0
        opening = np.array([] if start else [first_input], np.int32)
        tokens = np.concatenate([opening, stream.read(max(start - 1, 0), start + size)])
        padded = np.pad(tokens, (0, size + 1 - len(tokens)))
        is_scored = (np.arange(1, size + 1) < len(tokens)) & ~np.isin(padded[1:], self._start)
        return np.stack([padded[:-1], padded[1:], is_scored]).reshape(3, count, self.length)

    def _require_enough(self, text: RunText, corpus: int) -> None:
        division = text.division
        name = text.names[corpus] if self.config.weights else ", ".join(text.names)
        kept = size_of(division.kept(corpus))
        held = len(division.corpora[corpus].stream) - kept
        remedy = "Add text, or shorten the sequences."
        if division.copies:
            remedy = (
                "Text that is also held out or scored is never trained on. Add other text to "
                "data.train, or change data.valid and eval.tasks so that they do not hold the "
                "training text."
            )
        require(
            kept > self.length,
            f"data.train: {name} has {kept:,} tokens"
            + (f" once {held:,} are held out for validation" if held else "")
            + f", and one sequence needs {self.length + 1:,}. {remedy}",
        )

    @cached_property
    def order(self) -> Order:
        return Order(self.config, self.batch_size)

    @cached_property
    def _windows(self) -> list[Any]:
        """For each source, an endless Grain dataset of `length + 1` tokens each."""
        return [self._shuffled_windows(index) for index in range(len(self._streams))]

    def _shuffled_windows(self, source: int) -> Any:
        grain = _grain()
        stream, length = self._streams[source], self.length
        count, spare = divmod(len(stream) - 1, length)
        seed = int(
            np.random.SeedSequence([self.seed, self.order.shuffles[source]]).generate_state(1)[0]
        )

        def read(index: int, window: int) -> Int[np.ndarray, " length+1"]:
            # Each epoch shifts the windows, so that the tokens that fill none are not always lost.
            shift = np.random.SeedSequence([seed, index // count]).generate_state(1)[0]
            start = window * length + int(shift) % (spare + 1)
            return stream.read(start, start + length + 1)

        return grain.MapDataset.range(count).shuffle(seed).repeat().map_with_index(read)

    def _as_batch(
        self, inputs: Int[np.ndarray, "batch length"], targets: Int[np.ndarray, "batch length"]
    ) -> Rows:
        batch = {
            "inputs": inputs.copy(),
            "targets": targets.copy(),
            "weights": np.ones(inputs.shape, np.float32),
        }
        if self.config.mask_documents and self.tokenizer.end_of_text is not None:
            start = self._start[0] if self._start else None
            batch |= document_layout(inputs, targets, self.tokenizer.end_of_text, start)
        return batch


def _grain() -> Any:
    return import_for("Training on text", "grain", "grain")
