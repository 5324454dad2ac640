"""Text, token ids or a run's own task, as a stream of batches from two alternating halves."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from loopjax.data.documents import read_pieces
from loopjax.data.sources import Names, scored_sources
from loopjax.data.tokenizing import encode_pieces
from loopjax.errors import UserError, require
from loopjax.evaluation.scoring import TOKENS_PER_SHARD
from loopjax.generation.language_model import tokenizer_of
from loopjax.model.network import Batch
from loopjax.model.transformer import LoopedTransformer
from loopjax.tasks.task import Task

# A model's whole context can be tens of thousands of tokens, and every loop of it is read.
USUAL_LENGTH = 1024
TASK_ROWS = 64
CHOOSING, VERIFYING = 0, 1

Ids = Int[np.ndarray, " _tokens"]


@dataclasses.dataclass(frozen=True)
class Examples:
    """`rows()` reads them anew. Each has `inputs`, `targets`, `weights`, `has_answer`, `live`."""

    rows: Callable[[], Iterable[Batch]]
    is_text: bool
    limit: int | None = None
    # The depth at which a task reads its answers, if that is not the model's own.
    loops: int | None = None

    def batches(self, shards: int) -> Iterator[tuple[int, Batch]]:
        """Each with its half. All have one shape: spare rows are zeros, and count for nothing."""
        rows = itertools.islice(self.rows(), self.limit)
        first = list(itertools.islice(rows, 2))
        require(
            len(first) == 2,
            "Diagnosis needs two examples or windows of text at least: half choose the exit "
            "settings, and half verify them. Give more data.",
        )
        size = shards * max(1, TOKENS_PER_SHARD // first[0]["weights"].size)
        spare = {name: np.zeros_like(value) for name, value in first[0].items()}
        every = itertools.chain(first, rows)
        while pair := list(itertools.islice(every, 2 * size)):
            for half in (CHOOSING, VERIFYING):
                if own := pair[half::2]:
                    own += [spare] * (size - len(own))
                    yield half, {name: np.stack([row[name] for row in own]) for name in spare}

    def half(self, which: int, shards: int) -> Iterator[Batch]:
        return (batch for half, batch in self.batches(shards) if half == which)


def names_files(text: object) -> bool:
    names = text if isinstance(text, list | tuple) and text else [text]
    return all(isinstance(name, str | os.PathLike) for name in names)


def of_text(model: LoopedTransformer, names: Names, length: int) -> Examples:
    """Documents are joined and cut into windows, as in training."""
    tokenizer, sources = tokenizer_of(model), scored_sources(names)

    def rows() -> Iterator[Batch]:
        rest, width = np.array([tokenizer.end_of_text or 0]), 0
        for block, _ in encode_pieces(read_pieces(sources, "text", None), tokenizer):
            rest = np.concatenate([rest, block], dtype=np.int32, casting="unsafe")
            width = width or min(length, max(1, len(rest) // 2))  # a short text has two halves too
            whole = (len(rest) - 1) // width * width
            yield from _windows(model, rest[: whole + 1], width)
            rest = rest[whole:]
        yield from _windows(model, rest, width)

    return Examples(rows, is_text=True)


def of_ids(model: LoopedTransformer, given: Any, length: int) -> Examples:
    """One sequence, or several of any lengths. Each starts a new window."""
    try:
        nested = len(given) and np.ndim(given[0])
        sequences = [np.asarray(ids) for ids in (given if nested else [given])]
    except (TypeError, ValueError, KeyError):
        sequences = []
    if not sequences or not all(_are_ids(ids) for ids in sequences):
        raise UserError(
            f"Cannot read {given!r:.60} as token ids or as text. Token ids are a list of at "
            "least two whole numbers, or a list of such lists. For text, give a file's name."
        )
    longest = max(map(len, sequences))
    width = min(length, longest - 1 if len(sequences) > 1 else longest // 2)
    return Examples(
        lambda: (row for ids in sequences for row in _windows(model, ids, width)), is_text=True
    )


def of_task(task: Task) -> Examples:
    def rows() -> Iterator[Batch]:
        for batch in task.diagnosis_batches(TASK_ROWS):
            arrays = {name: np.asarray(value) for name, value in batch.items() if np.ndim(value)}
            scored = arrays["weights"] > 0
            live = scored
            if scored.ndim == 2:  # what follows a sequence's last scored position is padding
                live = np.logical_or.accumulate(scored[:, ::-1], 1)[:, ::-1]
            arrays = {"has_answer": scored, **arrays, "live": live}
            arrays |= {"scored_whole": np.ones(len(scored), bool)} if task.scored_whole else {}
            for row in np.flatnonzero(scored.reshape(len(scored), -1).any(1)):
                yield {name: value[row] for name, value in arrays.items()}

    first = next(iter(task.diagnosis_batches(TASK_ROWS)), None)
    if first is None:
        raise UserError(
            f"{type(task).__name__} has no validation examples to run the diagnosis on. Give it a "
            "method validation_batches."
        )
    return Examples(rows, is_text=False, loops=int(first["loops"]) if "loops" in first else None)


def _are_ids(ids: np.ndarray | Sequence) -> bool:
    return np.ndim(ids) == 1 and len(ids) >= 2 and np.issubdtype(np.asarray(ids).dtype, np.integer)


def _windows(model: LoopedTransformer, ids: Ids, width: int) -> Iterator[Batch]:
    for start in range(0, len(ids) - 1, width):
        part = ids[start : start + width + 1]
        model.check({"inputs": part[:, None]}, None)
        padded = np.pad(part.astype(np.int32), (0, width + 1 - len(part)))
        real = np.arange(width) < len(part) - 1
        marks = {"weights": real.astype(np.float32), "has_answer": real, "live": real}
        yield {"inputs": padded[:-1], "targets": padded[1:], **marks}
