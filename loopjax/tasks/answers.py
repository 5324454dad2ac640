"""Batches of packed examples, with the loss on their answers alone."""

import bisect
import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

from loopjax.data.config import DataConfig
from loopjax.data.prepare import bpe_size
from loopjax.data.scored import NOTHING_SCORED, Scored
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.turns import Marked, Marker, is_in_template
from loopjax.errors import require
from loopjax.settings import Unread
from loopjax.tasks.answer_examples import Entry, Reading, RunExamples
from loopjax.tasks.mixture import Mixture, quotas
from loopjax.tasks.task import Batch, Task

logger = logging.getLogger("loopjax")

# Rows are this long, unless an example needs more. They then grow by whole blocks of attention.
USUAL_LENGTH, LENGTH_STEP = 512, 128

Packed = TypeVar("Packed")


class AnswerData(Task):
    """Any fault in the data is raised on construction. All of it is held in memory, as tokens."""

    works_ahead = True
    _needs = "task.kind='answers' needs data.train: prompts and answers, or chats."

    tokenizer: Tokenizer

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        mixing = ("weights", "later_weights", "answers", "first_step", "places")
        packing = ("separator", "mask_documents", "special_tokens")
        reason = f"on task.kind={values['task.kind']!r}"
        yield [f"data.{name}" for name in (*mixing, *packing)], reason

    def __init__(
        self,
        config: DataConfig,
        *,
        length: int,
        batch_size: int,
        seed: int,
        context: int | None = None,
        tokenizer: Tokenizer | None = None,
        prefixes: bool = False,
        joins_turns: bool = True,
        scored: Scored = NOTHING_SCORED,
        for_search: bool = False,
    ) -> None:
        """Rows grow from `length` to hold the longest example, as far as `context`. With no
        `context`, longer examples are left out. `scored` and `for_search` are as for text.
        """
        require(config.train, self._needs)
        require(
            bpe_size(config.tokenizer) is None,
            f"data.tokenizer={config.tokenizer} asks for a new tokenizer, which can be "
            "trained on plain text only. Make it with loopjax prepare, and set "
            "data.tokenizer to that folder.",
        )
        tokenizer = tokenizer or Tokenizer.load(config.tokenizer or "bytes")
        config = _dated(config, tokenizer)
        marker = Marker(tokenizer, joins_turns, config.date)
        reading = self._reading(marker)
        examples = RunExamples(config, reading, context or length, not context, scored, for_search)
        self._turn_ends = marker.turn_ends
        self.tokenizer = self.with_turn_ends(tokenizer)
        if (
            context
            and (fitting := self._fitting_length(length, examples.longest, context)) != length
        ):
            length = fitting
            logger.info(f"train.length is {length:,}, to hold the longest example.")
        self.config, self.length, self.batch_size, self.seed = config, length, batch_size, seed
        self._prefixes, self._too_long = prefixes, examples.too_long
        self._arrange(examples)

    def _reading(self, marker: Marker) -> Reading:
        return Reading(marker)

    def _fitting_length(self, length: int, longest: int, context: int) -> int:
        if longest <= length:
            return length
        return min(math.ceil(longest / LENGTH_STEP) * LENGTH_STEP, context)

    def _arrange(self, examples: RunExamples) -> None:
        train, whole = (
            _sequences(examples.train_entries),
            list(map(_sequences, examples.valid_entries)),
        )
        valid = capped(whole, self.config.valid_tokens)
        self.fingerprint = digest(train)
        self.valid_fingerprint = digest([example for own in valid for example in own])
        order = np.random.default_rng(self.seed).permutation(len(train))
        self._rows: list[list[Any]] = packed([train[n] for n in order], self.length)
        self._valid: list[list[list[Any]]] = [packed(own, self.length) for own in valid]
        shares, counts = list(map(answer_tokens, whole)), list(map(answer_tokens, valid))
        self._mixture = Mixture(examples.valid_names, shares, counts, list(map(len, self._valid)))
        answers = answer_tokens(train)
        logger.info(
            f"{len(train):,} examples with {answers:,} tokens of answers fill {len(self._rows):,} "
            f"rows: {len(self._rows) / self.batch_size:,.1f} steps an epoch."
        )

    def _as_batch(self, rows: Sequence[list[Any]], size: int) -> dict[str, np.ndarray]:
        return as_batch(rows, size, self.length, self._prefixes)

    def with_turn_ends(self, tokenizer: Tokenizer) -> Tokenizer:
        """A base model's end tokens may lack the one that ends a turn, and it must stop there."""
        return functools.reduce(Tokenizer.also_ending_at, self._turn_ends, tokenizer)

    def batch(self, step: int) -> Batch:
        first, count = int(step) * self.batch_size, len(self._rows)
        places = (divmod(index, count) for index in range(first, first + self.batch_size))
        rows = [self._rows[shuffled(self.seed, epoch, count)[index]] for epoch, index in places]
        return self._as_batch(rows, self.batch_size)

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        waiting = list(map(iter, self._valid))
        too_long = {key: np.array(n, np.int32) for key, n in self._too_long.items() if n}
        for sources in self._mixture.batches(batch_size):
            rows = [next(waiting[source]) for source in sources]
            batch = self._mixture.weighed(self._as_batch(rows, batch_size), sources) | too_long
            # A template may use tokens that only the tokenizer's config adds.
            sizes = np.pad(self.tokenizer.token_bytes, (0, 1)).take(batch["targets"], mode="clip")
            yield batch | {"bytes": sizes.astype(np.float32) * batch["weights"]}


def _dated(config: DataConfig, tokenizer: Tokenizer) -> DataConfig:
    """A run keeps the date on which it began, so that it has the same batches on a later day."""
    if not is_in_template(tokenizer, "strftime_now"):
        return dataclasses.replace(config, date="")
    now = datetime.now().isoformat(timespec="seconds")
    return dataclasses.replace(config, date=config.date or now)


def _sequences(entries: Sequence[Entry]) -> list[Marked]:
    return [sequence for entry in entries for sequence in entry.sequences]


def _positions(example: Any) -> int:
    return len(example.ids) - 1


def packed(
    examples: Sequence[Packed], length: int, size_of: Callable[[Packed], int] = _positions
) -> list[list[Packed]]:
    """Each goes to the fullest row that has room for it."""
    rows: list[list[Packed]] = []
    # The rooms that any row has left, in order, and the rows that have each.
    rooms, having = list[int](), dict[int, list[list[Packed]]]()
    for example in examples:
        size = size_of(example)
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            room, row = length, list[Packed]()
            rows.append(row)
        else:
            room = rooms[place]
            row = having[room].pop()
            if not having[room]:
                del rooms[place], having[room]
        row.append(example)
        if room - size not in having:
            bisect.insort(rooms, room - size)
        having.setdefault(room - size, []).append(row)
    return rows


def as_batch(
    rows: Sequence[list[Marked]], size: int, length: int, prefixes: bool = False
) -> dict[str, np.ndarray]:
    """An example sees only itself, from position 0. Padding is segment 0, and has no weight."""
    names = ("inputs", "targets", "segments", "positions")
    batch: dict[str, np.ndarray] = {name: np.zeros((size, length), np.int32) for name in names}
    batch["weights"] = np.zeros((size, length), np.float32)
    ends = np.zeros((size, length), np.int32)  # of what comes before each example's first answer
    for index, row in enumerate(rows):
        start = 0
        for segment, (ids, is_answer) in enumerate(row, 1):
            count = len(ids) - 1
            own = index, slice(start, start + count)
            batch["inputs"][own], batch["targets"][own] = ids[:-1], ids[1:]
            batch["segments"][own], batch["positions"][own] = segment, np.arange(count)
            batch["weights"][own], ends[own] = is_answer[1:], start + is_answer.argmax()
            start += count
    return batch | {"prefix": ends} if prefixes else batch


@functools.lru_cache(2)
def shuffled(seed: int, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def capped(sources: Sequence[list[Marked]], cap: int) -> list[list[Marked]]:
    """The first examples of each source, as far as the one that fills its quota of tokens."""
    ends = [np.cumsum([0, *(len(example.ids) for example in own)]) for own in sources]
    wanted = quotas([int(own[-1]) for own in ends], cap)
    counts = map(np.searchsorted, ends, wanted)
    return [own[:count] for own, count in zip(sources, counts, strict=True)]


def answer_tokens(examples: Sequence[Marked]) -> int:
    return sum(int(example.is_answer.sum()) for example in examples)


def digest(examples: Sequence[Marked]) -> str:
    hashed = hashlib.sha256()
    for ids, is_answer in examples:
        hashed.update(len(ids).to_bytes(8) + ids.astype("<i4").tobytes() + is_answer.tobytes())
    return hashed.hexdigest()
