"""Mazes as tokens, generated or from files that spell them as Maze-Hard does."""

import dataclasses
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from pydantic import Field

from loopjax.errors import require
from loopjax.limits import MOST_POSITIONS, MOST_SIDE
from loopjax.model.config import ModelConfig
from loopjax.settings import Unread
from loopjax.tasks.held_out import Codes
from loopjax.tasks.mazes import GOAL, START, draw_maze, maze_codes
from loopjax.tasks.puzzles.origins import Origin, read_pairs
from loopjax.tasks.puzzles.task import MOST_VALIDATED, Cells, Puzzles, PuzzleTask

# By token: padding, wall, corridor, start, goal and path.
MARKS = "?# SGo"
WALL, CORRIDOR, FROM, TO, PATH = range(1, len(MARKS))
USUAL_SIZE, USUAL_COUNT = 9, 8192

Marks = Bool[Array, "mazes side side"]


@dataclasses.dataclass
class MazeTask(PuzzleTask):
    """Mazes from `data.train`, or else generated. Any shortest path solves one.

    Args:
        size, count: The side of a generated maze without its border, by default 9, and how many
            there are, by default 8,192.
        symmetries: Whether mazes are turned and flipped.
    """

    spelling = re.compile(r"[# SGo\n]{4,}")

    size: Annotated[int | None, Field(ge=3, le=MOST_SIDE)] = None
    count: Annotated[int | None, Field(ge=1, le=MOST_POSITIONS)] = None
    symmetries: bool = True

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["data.train"]:
            yield ["task.size", "task.count"], "with data.train, as it is for generated mazes"

    @property
    def vocab_size(self) -> int:
        return len(MARKS)

    def read_files(self) -> dict[str, Puzzles]:
        files, cells = {}, ((self.size or USUAL_SIZE) + 2) ** 2
        if self.data.train:
            files["train"] = _read(self.sources("train"), None)
            cells = files["train"].inputs.shape[1]
        if self.data.valid:
            files["valid"] = _read(self.sources("valid"), cells)
        return files

    def split(self, files: Mapping[str, Puzzles]) -> tuple[Puzzles, Puzzles]:
        if self.data.train:
            return super().split(files)
        training = self._generated(f"train {self.seed}", self.count or USUAL_COUNT)
        held_out = files.get("valid") or self._generated("validation", MOST_VALIDATED)
        return self.kept_apart(training, held_out)

    def classes(self, puzzles: Puzzles) -> Codes:
        side = math.isqrt(puzzles.inputs.shape[1])
        return maze_codes(puzzles.inputs.reshape(-1, side, side))

    def _generated(self, name: str, count: int) -> Puzzles:
        draws, size = random.Random(name), self.size or USUAL_SIZE
        mazes = [draw_maze(draws, size) for _ in range(count)]
        images, paths = map(np.stack, zip(*mazes, strict=True))
        kinds = [(images == START).all(-1), (images == GOAL).all(-1), images.any(-1)]
        inputs = np.select(kinds, [FROM, TO, CORRIDOR], WALL).astype(np.uint8)
        targets = np.where((paths > 0) & (inputs == CORRIDOR), np.uint8(PATH), inputs)
        rows = (x.reshape(count, -1) for x in (inputs, targets))
        return Puzzles(np.full(count, "a generated maze", object), *rows)

    def read(self, sources: Sequence[Origin], model: ModelConfig) -> Puzzles:
        return _read(sources, model.context)

    def verdicts(self, inputs: Any, targets: Any, answers: Any) -> dict[str, Any]:
        exact = super().verdicts(inputs, targets, answers)["solved"]
        path, side = answers == PATH, math.isqrt(inputs.shape[1])
        cells = path, inputs == CORRIDOR, inputs == FROM, inputs == TO
        is_same_maze = (path | (answers == inputs)).all(1)
        is_other_path = is_same_maze & is_shortest(*(x.reshape(-1, side, side) for x in cells))
        return {"solved": exact | is_other_path, "exact_match": exact}

    def varied(self, puzzles: Puzzles, rng: np.random.Generator) -> Puzzles:
        turns = _turns(puzzles.inputs.shape[1])
        places = turns[rng.integers(8 if self.symmetries else 1, size=puzzles.size)]
        turned = (np.take_along_axis(x, places, 1) for x in (puzzles.inputs, puzzles.targets))
        return Puzzles(puzzles.places, *turned)

    def written(self, answer: Cells, puzzle: Cells) -> str:
        return "".join(MARKS[token if token < len(MARKS) else 0] for token in answer.tolist())

    def drawn(self, answer: Cells, puzzle: Cells) -> str:
        side, text = math.isqrt(len(answer)), self.written(answer, puzzle)
        return "\n".join(text[start : start + side] for start in range(0, len(text), side))


def _turns(cells: int) -> np.ndarray:
    square = np.arange(cells).reshape(math.isqrt(cells), -1)
    return np.stack([np.rot90(x, n).ravel() for x in (square, square.T) for n in range(4)])


def _read(sources: Sequence[Origin], cells: int | None) -> Puzzles:
    places, rows = [], []
    for place, maze, answer in (pair for source in sources for pair in read_pairs(source)):
        given = _tokens(maze, place)
        cells = cells or len(given)
        require(
            math.isqrt(cells) ** 2 == cells == len(given),
            f"{place}: the maze has {len(given):,} cells. It must be square, and as large as "
            f"those of training, which have {cells:,}.",
        )
        require(
            [(given == mark).sum() for mark in (FROM, TO, PATH)] == [1, 1, 0],
            f"{place}: the maze must have exactly one start (S) and one goal (G). Path marks (o) "
            "belong only in the answer. Correct the maze.",
        )
        target = np.zeros_like(given) if answer is None else _tokens(answer, place)
        require(
            answer is None or np.array_equal(np.where(target == PATH, CORRIDOR, target), given),
            f"{place}: the answer must be the same maze, with o along the corridors of its path.",
        )
        places.append(place)
        rows.append((given, target))
    require(rows, f"{', '.join(map(str, sources))} holds no maze.")
    return Puzzles(np.array(places, object), *np.stack(rows, 1))


def _tokens(text: Any, place: str) -> Cells:
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    require(
        isinstance(text, str) and text and set(text) <= {*MARKS[1:], "\n"},
        f"{place}: a maze is text, with # for a wall, a space for a corridor, S for the start, G "
        "for the goal and o for the path.",
    )
    lines = text.strip("\n").split("\n")
    require(
        len(lines) == 1 or all(len(line) == len(lines) for line in lines),
        f"{place}: the maze has {len(lines)} lines, so each must have {len(lines)} cells.",
    )
    return np.array([MARKS.index(mark) for mark in "".join(lines)], np.uint8)


@jax.jit
def is_shortest(path: Marks, corridors: Marks, start: Marks, goal: Marks) -> Bool[Array, " mazes"]:
    """`path` has neither end. It must join them, and have no cell to spare."""
    fewest = _steps(corridors, start, goal)
    joins = _steps(path & corridors, start, goal) > 0
    return joins & (path.sum((1, 2)) == fewest - 1)


def _steps(passable: Marks, start: Marks, goal: Marks) -> Int[Array, " mazes"]:
    """From the start to the goal, or 0 if there is no way."""

    def spread(state: tuple) -> tuple:
        front, unseen, steps, taken = state
        wide = jnp.pad(front, ((0, 0), (1, 1), (1, 1)))
        beside = wide[:, :-2, 1:-1] | wide[:, 2:, 1:-1] | wide[:, 1:-1, :-2] | wide[:, 1:-1, 2:]
        front = beside & unseen
        steps = jnp.where((front & goal).any((1, 2)), taken + 1, steps)
        return front, unseen & ~front, steps, taken + 1

    first = start, passable | goal, jnp.zeros(len(start), jnp.int32), jnp.int32(0)
    return jax.lax.while_loop(lambda state: state[0].any(), spread, first)[2]
