"""Any pairs of an input and an output: texts, lists of whole numbers, or grids of them.

A value v, or a text's byte, is token v + 4. Marks end each line of a grid, and the whole.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from loopjax.data.sources import split_names
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.tasks.puzzles.origins import Origin, read_pairs
from loopjax.tasks.puzzles.task import PADDING, Cells, Puzzles, PuzzleTask

# An input that is text ends in a mark of its own, which tells how to write its answer.
END, LINE_END, TEXT_END, FIRST_VALUE = 1, 2, 3, 4
MOST_VALUE, MOST_LENGTH = 2**16 - 1 - FIRST_VALUE, 2**16
_FORMS = {END: "lists or grids of numbers", TEXT_END: "text"}


class _Pair(NamedTuple):
    place: str
    given: list[int]
    answer: list[int]
    # Why a table's row was read as text, if it looks meant as a list.
    typo: str = ""

    @property
    def length(self) -> int:
        return max(len(self.given), len(self.answer))


@dataclasses.dataclass
class PairsTask(PuzzleTask):
    """Your own inputs and outputs, from `data.train`.

    Args:
        length: The tokens in a row, by default those of the longest input or output. Raise it to
            leave room for longer inputs later.
    """

    first_cell_token = FIRST_VALUE

    length: Annotated[int | None, Field(ge=1, le=MOST_LENGTH)] = None

    @property
    def vocab_size(self) -> int:
        arrays = (x for part in self._prepared.parts for x in (part.inputs, part.targets))
        return 1 + max(int(x.max(initial=0)) for x in arrays)

    def read_files(self) -> dict[str, Puzzles]:
        require(self.data.train, "task.kind='pairs' needs data.train: inputs and their outputs.")
        keys = ["train", "valid"] if self.data.valid else ["train"]
        read = [_read(self.sources(key)) for key in keys]
        length = self.length or max(pair.length for pairs in read for pair in pairs)
        padded = (_padded(pairs, length, "task.length") for pairs in read)
        return dict(zip(keys, padded, strict=True))

    def read(self, sources: Sequence[Origin], model: ModelConfig) -> Puzzles:
        pairs = _read(sources)
        mismatch = self._mismatch(pairs[0], model)
        require(not mismatch, mismatch)
        for pair in pairs:
            require(
                max(pair.given) < model.vocab_size,
                f"{pair.place}: the input is outside the model's vocabulary. It holds a number or "
                "a character code that is greater than any that the model was trained on. Remove "
                "that value, or train a model on data that includes it.",
            )
        return _padded(pairs, model.context, "the model's length")

    def _mismatch(self, pair: _Pair, model: ModelConfig) -> str:
        """A model does not store its form, so its vocabulary or its training file must tell."""
        trained = own = pair.given[-1]
        if model.vocab_size <= FIRST_VALUE + ord(" "):
            trained = END
        elif any(map(os.path.isfile, split_names(self.data.train))):
            with contextlib.suppress(UserError, StopIteration):
                trained = next(_each(self.sources("train"))).given[-1]
        if trained == own:
            return ""
        example = ", such as [[1, 2], [3, 4]]" * (trained == END)
        return pair.typo or (
            f"{pair.place}: the puzzles are {_FORMS[own]}, but the model was trained on "
            f"{_FORMS[trained]}{example}. Write them as in its training file. If that file has "
            "been replaced since training, restore it or move it away."
        )

    def written(self, answer: Cells, puzzle: Cells) -> Any:
        ends = np.flatnonzero(np.isin(answer, (PADDING, END, TEXT_END)))
        tokens = answer[: ends[0] if ends.size else None].astype(int)
        if TEXT_END in puzzle:
            return bytes(x for x in tokens - FIRST_VALUE if 0 <= x < 256).decode(errors="replace")
        lines = np.split(tokens, 1 + np.flatnonzero(tokens == LINE_END))
        values = [(line[line != LINE_END] - FIRST_VALUE).tolist() for line in lines]
        if len(values) == 1:
            return values[0]
        return values if values[-1] else values[:-1]

    def drawn(self, answer: Cells, puzzle: Cells) -> str:
        if isinstance(value := self.written(answer, puzzle), str):
            return value
        lines = value if value and isinstance(value[0], list) else [value]
        return "\n".join(" ".join(map(str, line)) for line in lines)


def _read(sources: Sequence[Origin]) -> list[_Pair]:
    pairs: list[_Pair] = []
    for pair in _each(sources):
        first = pairs[0] if pairs else pair
        require(
            all(x[-1] == first.given[-1] for x in (pair.given, pair.answer) if x),
            pair.typo
            or first.typo
            or f"{pair.place}: text and lists of numbers are mixed, either within this example or "
            f"between it and the first example ({first.place}). Give every input and output in "
            "the same form.",
        )
        pairs.append(pair)
    require(pairs, f"{', '.join(map(str, sources))} holds no example.")
    return pairs


def _each(sources: Sequence[Origin]) -> Iterator[_Pair]:
    for source in sources:
        for place, given, answer in read_pairs(source):
            typo = ""
            if source.kind in ("csv", "tsv"):
                typo = _typo(given, place, "input") or _typo(answer, place, "output")
                given, answer = _from_cells(given, answer)
            if isinstance(given, str) and type(answer) is int:
                answer = str(answer)
            tokens = _tokens(given, place, "input")
            output = [] if answer is None else _tokens(answer, place, "output")
            yield _Pair(place, tokens, output, typo)


def _typo(cell: str | None, place: str, name: str) -> str:
    """It only explains a refusal, as a text puzzle may well have unmatched brackets."""
    if not cell or not (unclosed := cell.count("[") - cell.count("]")):
        return ""
    if not re.fullmatch(r"(?=\D*\d)[\d\s,\[\]]+", cell):
        return ""
    return (
        f"{place}: the {name} {cell!r:.60} is missing a '{']' if unclosed > 0 else '['}'. Add it."
    )


def _from_cells(given: str, answer: str | None) -> tuple[Any, Any]:
    """A table holds a list as JSON. An input of brackets with no number in them is text."""
    with contextlib.suppress(ValueError, RecursionError):
        if any(map(str.isdigit, given)) and isinstance(value := json.loads(given), list):
            return value, answer and json.loads(answer)
    return given, answer


def _tokens(value: Any, place: str, name: str) -> list[int]:
    if isinstance(value, str):
        return [*(FIRST_VALUE + byte for byte in value.encode(errors="replace")), TEXT_END]
    value = value if isinstance(value, list) else [value]
    is_grid = bool(value) and all(isinstance(line, list) for line in value)
    tokens = []
    for line in value if is_grid else [value]:
        for x in line:
            require(
                type(x) is int and 0 <= x <= MOST_VALUE,
                f"{place}: the {name} holds {x!r:.40}. Give text, or a list or a grid of whole "
                f"numbers from 0 to {MOST_VALUE:,}.",
            )
        tokens += [FIRST_VALUE + x for x in line] + [LINE_END] * is_grid
    return [*tokens, END]


def _padded(pairs: Sequence[_Pair], length: int, limit: str) -> Puzzles:
    most, limit = (length, limit) if length <= MOST_LENGTH else (MOST_LENGTH, "the limit")
    for pair in pairs:
        require(
            pair.length <= most,
            f"{pair.place}: the example takes {pair.length:,} tokens with its special tokens, and "
            f"{limit} is {most:,}. Shorten it, or train with a greater task.length.",
        )
    arrays = np.full((2, len(pairs), length), PADDING, np.uint16)
    for index, (_, given, answer, _) in enumerate(pairs):
        arrays[0, index, : len(given)], arrays[1, index, : len(answer)] = given, answer
    return Puzzles(np.array([pair.place for pair in pairs], object), *arrays)
