"""ARC-AGI. A task is known to the model by an identifier, which its demonstrations train.

A grid lies on a square of padding, with a border below it and to its right. Colour c is token
c + 2. Each task has several views, a turn and a recolouring, and each view an identifier.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from jaxtyping import Bool, Float, Int
from pydantic import Field

from loopjax.data.sources import Names
from loopjax.errors import require
from loopjax.limits import MOST_SIDE
from loopjax.model.config import ModelConfig
from loopjax.tasks.held_out import Codes, codes_of, count_left_out, digest_of, held_out_mask
from loopjax.tasks.puzzles.arc_files import (
    COLOURS,
    Grid,
    GridPair,
    kaggle_split,
    read_arc_tasks,
    task_place,
)
from loopjax.tasks.puzzles.arc_identifiers import ArcIdentifiers
from loopjax.tasks.puzzles.origins import Origin
from loopjax.tasks.puzzles.task import MOST_VALIDATED, PADDING, Cells, Puzzles, PuzzleTask, Tokens

BORDER, BLACK, ATTEMPTS = 1, 2, 2


@dataclasses.dataclass
class ArcTask(PuzzleTask):
    """ARC-AGI. It trains on `data.train`, and on the demonstrations of `data.valid`.

    A pair of `data.train` that is a test of `data.valid`, in any view, is left out.

    Args:
        size: The side of the square that holds a grid. Half of the training examples are moved
            about in it.
        views: The views of each task. A view turns or flips it, permutes every colour but black,
            and has an identifier of its own.
    """

    first_cell_token = BLACK

    size: Annotated[int, Field(ge=1, le=MOST_SIDE)] = 30
    views: Annotated[int, Field(ge=1, le=2**16)] = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._known: ArcIdentifiers | None = None

    @property
    def vocab_size(self) -> int:
        return BLACK + COLOURS

    @property
    def model_sizes(self) -> dict[str, int]:
        return super().model_sizes | {"identifiers": self.arc_tasks.count}

    @functools.cached_property
    def _examples(self) -> dict[str, list[GridPair]]:
        require(self.data.train, "task.kind='arc_agi' needs data.train: ARC's JSON files.")
        return {key: _examples_in(self.sources(key), self.size) for key in ("train", "valid")}

    @functools.cached_property
    def arc_tasks(self) -> ArcIdentifiers:  # type: ignore[override]
        """Every task has identifiers, even if all of its pairs are left out."""
        known = self._known or ArcIdentifiers((), self.views, self.seed)
        return known.with_tasks_of(itertools.chain(*self._examples.values()))

    def go_on_from(self, known: ArcIdentifiers) -> None:
        """For training: these tasks keep their identifiers and views, and others are added."""
        self._known, self.views = known, known.views

    def keep_to(self, known: ArcIdentifiers) -> None:
        """For a trained model, which knows no other tasks."""
        known.require_found("The model's run folder")
        self.arc_tasks, self.views = known, known.views

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """It covers the identifiers and views, where they do not follow from files and seed."""
        examples, own = [*itertools.chain(*self._examples.values())], self.arc_tasks
        ranks = np.unique([example.as_written for example in examples], return_inverse=True)[1]
        firsts = np.array([own.first_of(example) for example in examples], np.int64)
        has_own_views = self.views == 1 or own.seed == self.seed
        if has_own_views and np.array_equal(firsts, ranks * self.views):
            return super().fingerprint
        _, inputs, targets, identifiers = self.parts.training
        return digest_of(inputs, targets, np.asarray(identifiers), np.array(own.seed))

    def narrowed(self, names: Names, held_out: bool) -> Names:
        return kaggle_split(names, held_out)

    def groups(self, puzzles: Puzzles) -> Int[np.ndarray, " puzzles"]:
        """Each task counts alike, however many tests it has, as in the ARC Prize."""
        return np.unique([*map(task_place, puzzles.places)], return_inverse=True)[1]

    def read_files(self) -> dict[str, Puzzles]:
        return {key: self.rows(examples) for key, examples in self._examples.items()}

    def split(self, files: Mapping[str, Puzzles]) -> tuple[Puzzles, Puzzles]:
        training, shown, tests = self._apart()
        return self.rows(training + shown), self.rows(tests)

    def set_apart(self, training: Puzzles) -> tuple[Puzzles, Puzzles]:
        """The tests of a few training tasks, whose demonstrations are still trained on."""
        own, shown, _ = self._apart()
        tests = [example for example in own if example.is_test]
        codes = self._pair_codes(tests)
        chosen = held_out_mask(codes, MOST_VALIDATED) | np.isin(codes, np.sort(codes)[:1])
        tests = list(itertools.compress(tests, chosen))
        kept = itertools.compress(own, ~self._gives_away(own, tests))
        return self.rows([*kept, *shown]), self.rows(tests)

    def _apart(self) -> tuple[list[GridPair], list[GridPair], list[GridPair]]:
        """The pairs of `data.train` to train on, and `data.valid`'s demonstrations and tests."""
        held = self._examples["valid"]
        tests = [example for example in held if example.is_test]
        held_tasks = {example.task for example in held}
        known = [example for example in self._examples["train"] if example.answer is not None]
        shared = self._gives_away(known, tests) | [e.task in held_tasks for e in known]
        count_left_out(shared)
        shown = [example for example in held if not example.is_test]
        answered = [example for example in tests if example.answer is not None]
        return list(itertools.compress(known, ~shared)), shown, answered

    def _gives_away(
        self, examples: Sequence[GridPair], tests: Sequence[GridPair]
    ) -> Bool[np.ndarray, " examples"]:
        """Whether each is one of `tests`, or a test of the same task."""
        tasks = {example.task for example in tests}
        same_task = np.array([e.is_test and e.task in tasks for e in examples], bool)
        answered = [example for example in tests if example.answer is not None]
        return same_task | np.isin(self._pair_codes(examples), self._pair_codes(answered))

    def _pair_codes(self, examples: Sequence[GridPair]) -> Codes:
        """The same for a pair in all of its views."""
        turns = range(8 if self.views > 1 else 1)
        forms = ([_form(e, turn, recolours=self.views > 1) for e in examples] for turn in turns)
        return np.min([codes_of(each) for each in forms], 0)

    def read(self, sources: Sequence[Origin], model: ModelConfig) -> Puzzles:
        """The test inputs, each in its first view, which changes nothing."""
        tests = [example for example in _examples_in(sources, self.size) if example.is_test]
        require(tests, f"{', '.join(map(str, sources))} holds no test input.")
        return self.rows(tests)

    def rows(self, examples: Sequence[GridPair]) -> Puzzles:
        arrays = np.zeros((2, len(examples), self.size**2), np.uint8)
        for index, example in enumerate(examples):
            arrays[:, index] = self._laid(example.given), self._laid(example.answer)
        identifiers = np.array([self.arc_tasks.first_of(example) for example in examples], int)
        return Puzzles(np.array([e.place for e in examples], object), *arrays, identifiers)  # type: ignore[call-arg]

    def _laid(self, grid: Grid | None, top: int = 0, left: int = 0) -> Cells:
        square = np.full((self.size, self.size), PADDING, np.uint8)
        if grid is not None and grid.size:
            rows, columns = slice(top, top + len(grid)), slice(left, left + grid.shape[1])
            square[rows, columns] = BLACK + grid
            square[rows.stop : rows.stop + 1, columns] = BORDER
            square[rows, columns.stop : columns.stop + 1] = BORDER
        return square.ravel()

    def _grid(self, tokens: Cells) -> Grid:
        return self._grids(tokens[None])[0]

    def _grids(self, tokens: Tokens) -> list[Grid]:
        """Of each row, the greatest rectangle of colours that starts in the top left corner."""
        squares = tokens.reshape(-1, self.size, self.size)
        coloured = np.logical_and.accumulate((squares >= BLACK) & (squares < BLACK + COLOURS), 2)
        widths = np.minimum.accumulate(coloured.sum(2), 1)
        last = (widths * np.arange(1, self.size + 1)).argmax(1)
        return [
            square[: (row + 1) * bool(width[row]), : width[row]].astype(int) - BLACK
            for square, width, row in zip(squares, widths.tolist(), last.tolist(), strict=True)
        ]

    def _seen(self, grid: Grid, identifier: int, undo: bool = False) -> Grid:
        view = identifier % self.views
        colours = _recolouring(self.arc_tasks.seed, identifier) if view else np.arange(COLOURS)
        if undo:
            grid = np.rot90(colours.argsort()[grid], -view)
        grid = grid.T if view % 8 >= 4 else grid
        return grid if undo else colours[np.rot90(grid, view)]

    def in_views(
        self, puzzles: Puzzles, views: np.ndarray, rng: np.random.Generator | None = None
    ) -> Puzzles:
        """Each puzzle in the view beside it. With `rng`, it is also moved about the square."""
        assert puzzles.identifiers is not None
        identifiers = puzzles.identifiers + views
        arrays = np.stack([puzzles.inputs, puzzles.targets], 1)
        unseen = zip(self._grids(puzzles.inputs), self._grids(puzzles.targets), strict=True)
        for pair, identifier, own in zip(arrays, identifiers.tolist(), unseen, strict=True):
            grids = [self._seen(grid, identifier) for grid in own]
            room = self.size - np.max([grid.shape for grid in grids], 0)
            # Answers are read from the corner, so half of training stays there.
            corner = rng.integers(room + 1) if rng and rng.random() < 0.5 else (0, 0)
            pair[:] = [self._laid(grid, *corner) for grid in grids]
        return Puzzles(puzzles.places, arrays[:, 0], arrays[:, 1], identifiers)

    def varied(self, puzzles: Puzzles, rng: np.random.Generator) -> Puzzles:
        return self.in_views(puzzles, rng.integers(self.views, size=puzzles.size), rng)

    def vote(
        self, answers: Tokens, identifiers: np.ndarray, sureness: Float[np.ndarray, " views"]
    ) -> Tokens:
        """The two commonest answers over one puzzle's views. Ties go to the surer."""
        votes = collections.defaultdict(list)
        for tokens, identifier, sure in zip(answers, identifiers.tolist(), sureness, strict=True):
            grid = self._seen(self._grid(tokens), identifier, undo=True)
            votes[self._laid(grid).tobytes()].append(sure)
        ranked = sorted(votes, key=lambda x: (any(x), len(votes[x]), sum(votes[x])), reverse=True)
        return np.stack([np.frombuffer(x, np.uint8) for x in (ranked * ATTEMPTS)[:ATTEMPTS]])

    def written(self, answer: Cells, puzzle: Cells) -> list[list[int]]:
        return self._grid(answer).tolist()

    def drawn(self, answer: Cells, puzzle: Cells) -> str:
        return "\n".join(" ".join(map(str, line)) for line in self.written(answer, puzzle))


@functools.lru_cache  # A puzzle's input and its answer share one.
def _recolouring(seed: int, identifier: int) -> Int[np.ndarray, " colours"]:
    """It keeps black, which is nearly always the background."""
    colours = np.arange(COLOURS)
    colours[1:] = np.random.default_rng([seed, identifier]).permutation(colours[1:])
    return colours


def _examples_in(sources: Sequence[Origin], size: int) -> list[GridPair]:
    return [example for task in read_arc_tasks(sources, size) for example in task.examples]


def _form(example: GridPair, turn: int, recolours: bool) -> Int[np.ndarray, " numbers"]:
    """A pair's shapes and cells. If it `recolours`, colours are numbered as they first appear."""
    assert example.answer is not None
    grids = [np.rot90(x.T if turn >= 4 else x, turn) for x in (example.given, example.answer)]
    cells = np.concatenate([[0], *(grid.ravel() for grid in grids)])  # Black stays first.
    if recolours:
        _, first, cells = np.unique(cells, return_index=True, return_inverse=True)
        cells = first.argsort().argsort()[cells]
    return np.concatenate([*(grid.shape for grid in grids), cells])
