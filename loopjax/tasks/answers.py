"""Batches of packed examples, with the loss on their answers alone."""

import bisect
import functools
import hashlib
import logging
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from loopjax.data.config import DataConfig
from loopjax.data.examples import read_examples
from loopjax.data.options import listing
from loopjax.data.prepare import bpe_size
from loopjax.data.sources import Names, find_sources
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.turns import Marked, marked
from loopjax.errors import require
from loopjax.tasks.task import Batch, Task, held_out_mask

logger = logging.getLogger("loopjax")

MOST_HELD_OUT = 1000
UNUSED_KEYS = ("weights", "separator", "mask_documents", "special_tokens")

Row = list[Marked]


class AnswerData(Task):
    """Any fault in the data is raised on construction. All of it is held in memory, as tokens."""

    def __init__(
        self,
        config: DataConfig,
        *,
        length: int,
        batch_size: int,
        seed: int,
        tokenizer: Tokenizer | None = None,
        prefixes: bool = False,
    ) -> None:
        require(
            config.train, "task.kind='answers' needs data.train: prompts and answers, or chats."
        )
        for key in UNUSED_KEYS:
            require(not getattr(config, key), f"data.{key} has no effect on task.kind='answers'.")
        require(
            bpe_size(config.tokenizer) is None,
            f"data.tokenizer={config.tokenizer} is trained on text. Make it with loopjax prepare, "
            "and name that folder.",
        )
        self.config, self.length, self.batch_size, self.seed = config, length, batch_size, seed
        self._as_batch = functools.partial(as_batch, length=length, prefixes=prefixes)
        self.tokenizer = tokenizer or Tokenizer.load(config.tokenizer or "bytes")
        valid = self._read(config.valid, validation=True) if config.valid else []
        train = self._read(config.train, validation=False)
        if not config.valid:
            train, valid = _held_out(train)
        if cap := config.valid_tokens:
            valid = valid[: 1 + np.searchsorted(np.cumsum([len(each.ids) for each in valid]), cap)]
        self.fingerprint, self.valid_fingerprint = _digest(train), _digest(valid)
        order = np.random.default_rng(seed).permutation(len(train))
        self._rows, self._valid = packed([train[n] for n in order], length), packed(valid, length)
        answers = sum(int(each.is_answer.sum()) for each in train)
        logger.info(
            f"{len(train):,} examples with {answers:,} tokens of answers fill {len(self._rows):,} "
            f"rows: {len(self._rows) / batch_size:,.1f} steps an epoch."
        )

    def batch(self, step: int) -> Batch:
        first, count = int(step) * self.batch_size, len(self._rows)
        places = (divmod(index, count) for index in range(first, first + self.batch_size))
        rows = [self._rows[_shuffled(self.seed, epoch, count)[index]] for epoch, index in places]
        return self._as_batch(rows, self.batch_size)

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self._valid), batch_size):
            batch = self._as_batch(self._valid[start : start + batch_size], batch_size)
            # A template may use tokens that only the tokenizer's config adds.
            sizes = np.append(self.tokenizer.token_bytes, 0).take(batch["targets"], mode="clip")
            yield batch | {"bytes": sizes.astype(np.float32) * batch["weights"]}

    def _read(self, names: Names, validation: bool) -> list[Marked]:
        sources = find_sources(
            names, validation=validation, format=self.config.format, caller="train"
        )
        kept, too_long, longest, total = [], [], 0, 0
        for total, example in enumerate(read_examples(sources, self.config.field), 1):  # noqa: B007
            parts = list(marked(self.tokenizer, example))
            longest = max(longest, needed := max(len(part.ids) for part in parts) - 1)
            if needed > self.length:
                too_long.append(example.place)
            else:
                kept += parts
        message = (
            f"{len(too_long):,} of the {total:,} examples are longer than train.length="
            f"{self.length:,}, and are left out: {listing(too_long, most=3)}. With "
            f"train.length={longest:,}, all would fit."
        )
        require(kept, message)
        if too_long:
            logger.warning("%s", message)
        return kept


def packed(examples: Sequence[Marked], length: int) -> list[Row]:
    """Each goes to the fullest row that has room for it."""
    rows: list[Row] = []
    # The rooms that any row has left, in order, and the rows that have each.
    rooms, having = list[int](), dict[int, list[Row]]()
    for example in examples:
        size = len(example.ids) - 1
        if (place := bisect.bisect_left(rooms, size)) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = having[room := rooms[place]].pop()
            if not having[room]:
                del rooms[place], having[room]
        row.append(example)
        if room - size not in having:
            bisect.insort(rooms, room - size)
        having.setdefault(room - size, []).append(row)
    return rows


def as_batch(
    rows: Sequence[Row], size: int, length: int, prefixes: bool = False
) -> dict[str, np.ndarray]:
    """An example sees only itself, from position 0. Padding is segment 0, and has no weight."""
    names = ("inputs", "targets", "segments", "positions")
    batch: dict[str, np.ndarray] = {name: np.zeros((size, length), np.int32) for name in names}
    batch["weights"] = np.zeros((size, length), np.float32)
    ends = np.zeros((size, length), np.int32)  # of what comes before each example's first answer
    for index, row in enumerate(rows):
        end = 0
        for segment, (ids, is_answer) in enumerate(row, 1):
            own = index, slice(end, end := end + len(ids) - 1)
            values = (ids[:-1], ids[1:], segment, np.arange(len(ids) - 1), is_answer[1:])
            for array, value in zip(batch.values(), values, strict=True):
                array[own] = value
            ends[own] = own[1].start + is_answer.argmax()
    return batch | {"prefix": ends} if prefixes else batch


@functools.lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _held_out(examples: list[Marked]) -> tuple[list[Marked], list[Marked]]:
    """By a hash of the first prompt."""
    hashes = [zlib.crc32(ids[: is_answer.argmax()].tobytes()) for ids, is_answer in examples]
    sides: tuple[list[Marked], list[Marked]] = [], []
    for example, held in zip(examples, held_out_mask(np.array(hashes), MOST_HELD_OUT), strict=True):
        sides[int(held)].append(example)
    logger.info(f"No data.valid: holding out {len(sides[1]):,} of the {len(examples):,} examples.")
    return sides


def _digest(examples: Sequence[Marked]) -> str:
    digest = hashlib.sha256()
    for ids, is_answer in examples:
        digest.update(len(ids).to_bytes(8) + ids.astype("<i4").tobytes() + is_answer.tobytes())
    return digest.hexdigest()
