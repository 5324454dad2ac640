"""Sudoku, generated or from files. Token 1 is a blank, and token d + 1 is the digit d."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import Bool
from pydantic import Field

from loopjax.errors import require
from loopjax.limits import MOST_POSITIONS
from loopjax.model.config import ModelConfig
from loopjax.settings import AtLeastOne, Unread
from loopjax.tasks.held_out import Codes, codes_of, count_left_out
from loopjax.tasks.puzzles.origins import Origin
from loopjax.tasks.puzzles.sudoku_files import read_sudoku
from loopjax.tasks.puzzles.sudoku_solver import Grids, generate
from loopjax.tasks.puzzles.sudoku_symmetry import shuffled, signatures, small_repeats
from loopjax.tasks.puzzles.task import MOST_VALIDATED, Cells, Puzzles, PuzzleTask

log = logging.getLogger("loopjax")

BLANK = 1
USUAL_CLUES, USUAL_COUNT = {9: 36, 4: 6}, 2048
# Training's puzzles follow the run's seed. The other streams are the same for every run.
TRAINING, VALIDATION, TEST = range(3)
# At 4 x 4 only a few hundred puzzles differ by more than a symmetry, so few can be spared.
MOST_SPARED = 32


@dataclasses.dataclass
class SudokuTask(PuzzleTask):
    """Sudoku from `data.train`, or else generated.

    Args:
        size: The side of the grid.
        clues, grade: Generated puzzles have one solution and this many clues, by default 36 at size
            9. An `easy` one yields to cells that have one digit left. A `medium` one also needs
            digits that have one place left, and a `hard` one needs more.
        count: How many puzzles to train on. By default it is all of a file, or 2,048.
        reveal: Up to this share of a training puzzle's blanks is filled in, so that hard puzzles
            come with easier ones.
        symmetries: Whether each puzzle that is drawn has its digits relabelled and its bands,
            stacks and lines permuted, and may be transposed.
    """

    spelling = re.compile(r"[\d\s._*xX?-]{16,}")

    size: Literal[4, 9] = 9
    clues: AtLeastOne | None = None
    grade: Literal["any", "easy", "medium", "hard"] = "any"
    count: Annotated[int | None, Field(ge=1, le=MOST_POSITIONS)] = None
    reveal: Annotated[float, Field(ge=0, lt=1)] = 0.0
    symmetries: bool = True

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["data.train"]:
            reason = "with data.train, as it is for generated puzzles"
            yield ["task.clues"], reason
            if values["task.grade"] != "any":
                yield ["task.grade"], reason

    @property
    def vocab_size(self) -> int:
        return self.size + 2

    def generated(self, count: int, stream: int, clues: int | None, grade: str) -> Puzzles:
        rng = np.random.default_rng([self.seed if stream == TRAINING else 0, stream, 0])
        grids = generate(count, self.size, clues or USUAL_CLUES[self.size], grade, rng)
        return _as_tokens(np.full(count, "a generated puzzle", object), *grids)

    def classes(self, puzzles: Puzzles) -> Codes:
        """At 4 x 4 there are only two solutions, up to symmetry, so `repeats` has more to do."""
        return signatures(puzzles.targets - 1) if self.size == 9 else codes_of(puzzles.inputs)

    def repeats(self, puzzles: Puzzles, others: Puzzles) -> Bool[np.ndarray, " puzzles"]:
        return super().repeats(puzzles, others) | self._repeats_across_classes(puzzles, others)

    def _repeats_across_classes(
        self, puzzles: Puzzles, others: Puzzles
    ) -> Bool[np.ndarray, " puzzles"]:
        if self.size == 9:  # A file may give one puzzle with two solutions.
            return np.isin(codes_of(puzzles.inputs), codes_of(others.inputs))
        ours, theirs = (np.stack([x.inputs, x.targets]) - 1 for x in (puzzles, others))
        return small_repeats(ours, theirs, self.symmetries, reveals=self.reveal > 0)

    def read_files(self) -> dict[str, Puzzles]:
        keys = [key for key in ("train", "valid") if getattr(self.data, key)]
        return {key: _as_tokens(*read_sudoku(self.sources(key), self.size)) for key in keys}

    def split(self, files: Mapping[str, Puzzles]) -> tuple[Puzzles, Puzzles]:
        if self.data.train:
            training, held_out = super().split(files)
            training = self._counted(training)
        else:
            training = self.generated(self.count or USUAL_COUNT, TRAINING, self.clues, self.grade)
            held_out = files.get("valid") or self.generated(
                MOST_VALIDATED, VALIDATION, self.clues, self.grade
            )
            training, held_out = self.kept_apart(training, held_out)
        return self._unrepeated(training, held_out, is_named="valid" in files)

    def set_apart(self, training: Puzzles) -> tuple[Puzzles, Puzzles]:
        return self._unrepeated(*super().set_apart(training), is_named=False)

    def _counted(self, training: Puzzles) -> Puzzles:
        if not self.count:
            return training
        require(
            self.count <= training.size,
            f"task.count={self.count:,} is more than the {training.size:,} puzzles that "
            "data.train leaves for training. Lower it, or set it to None for all.",
        )
        order = np.random.default_rng([self.seed, TRAINING, 1]).permutation(training.size)
        return training.take(order[: self.count])

    def _unrepeated(
        self, training: Puzzles, held_out: Puzzles, is_named: bool
    ) -> tuple[Puzzles, Puzzles]:
        """The held-out puzzles give way, unless the user named them or too few would stay."""
        known = self._repeats_across_classes(held_out, training)
        if not known.any():
            return training, held_out
        if not is_named:
            if (~known).sum() >= min(MOST_SPARED, held_out.size / 2):
                log.info(f"Not scoring {known.sum():,} puzzles that repeat training ones.")
                return training, held_out.take(~known)
            held_out = held_out.take(slice(MOST_SPARED))
        count_left_out(shared := self._repeats_across_classes(training, held_out))
        return training.take(~shared), held_out

    def read(self, sources: Sequence[Origin], model: ModelConfig) -> Puzzles:
        return _as_tokens(*read_sudoku(sources, 4 if model.context == 16 else 9))

    def varied(self, puzzles: Puzzles, rng: np.random.Generator) -> Puzzles:
        grids = np.stack([puzzles.inputs, puzzles.targets]) - 1
        inputs, targets = 1 + (shuffled(grids, rng) if self.symmetries else grids)
        shown = rng.random(inputs.shape) < self.reveal * rng.random((puzzles.size, 1))
        return puzzles._replace(inputs=np.where(shown, targets, inputs), targets=targets)

    def written(self, answer: Cells, puzzle: Cells) -> str:
        return "".join(str(token - 1) if BLANK < token <= 10 else "." for token in answer)

    def drawn(self, answer: Cells, puzzle: Cells) -> str:
        side, text = math.isqrt(len(answer)), self.written(answer, puzzle)
        box = math.isqrt(side)
        groups = [" ".join(text[start : start + box]) for start in range(0, len(text), box)]
        lines = [" | ".join(groups[start : start + box]) for start in range(0, len(groups), box)]
        bands = ["\n".join(lines[start : start + box]) for start in range(0, side, box)]
        return f"\n{'-+-'.join(['-' * (2 * box - 1)] * box)}\n".join(bands)


def _as_tokens(places: np.ndarray, grids: Grids, solutions: Grids) -> Puzzles:
    return Puzzles(places, grids + 1, solutions + 1)
