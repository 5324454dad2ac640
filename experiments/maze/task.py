"""Mazes as images, for the convolutional network."""

import dataclasses
import functools
import random
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from loopjax.errors import require
from loopjax.limits import MOST_SIDE
from loopjax.model.network import Batch
from loopjax.settings import AtLeastOne
from loopjax.tasks.held_out import HeldOut, joined
from loopjax.tasks.mazes import draw_maze, maze_codes
from loopjax.tasks.task import Rows, ShippedTask

DIAGNOSIS_DRAWS, DIAGNOSIS_MAZES_A_DRAW = 2, 64
# From this size on, fewer than one draw in a billion is a held-out maze.
VAST_SIZE = 13


def draw_mazes(name: str, count: int, size: int) -> Rows:
    """The same mazes for the same `name`. Walls have no weight in the loss."""
    draws = random.Random(name)
    images, paths = zip(*(draw_maze(draws, size) for _ in range(count)), strict=True)
    inputs = np.stack(images)
    return {"inputs": inputs, "targets": np.stack(paths), "weights": inputs.max(-1)}


@dataclasses.dataclass
class MazeTask(ShippedTask):
    """Fresh mazes at every step. None is a held-out one, however it is turned or flipped."""

    batch_size: int
    seed: int
    size: Annotated[int, Field(ge=3, le=MOST_SIDE)] = 9
    test_mazes: AtLeastOne = 128

    scored_whole = True

    @functools.cached_property
    def held_out(self) -> HeldOut:
        names = (f"diagnosis {n}" for n in range(DIAGNOSIS_DRAWS))
        parts = [draw_mazes(name, DIAGNOSIS_MAZES_A_DRAW, self.size) for name in names]
        sets = {
            "test": draw_mazes("evaluation", self.test_mazes, self.size),
            "diagnosis": joined(parts),
        }
        return HeldOut(
            sets,
            lambda numbers, count: draw_mazes(str(numbers), count, self.size),
            lambda mazes: maze_codes(mazes["inputs"]),
            "task.size",
        )

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.held_out.fingerprint(chance=1.0 if self.size < VAST_SIZE else 0.0)

    def batch(self, step: int) -> Batch:
        mazes = draw_mazes(f"train {self.seed} {step}", self.batch_size, self.size)
        return self.held_out.avoided(mazes, (self.seed, int(step)))

    def test_rows(self, count: int) -> Batch:
        """The same for every seed."""
        require(
            count <= self.test_mazes,
            f"Only {self.test_mazes} test mazes are kept out of training, and {count} are asked "
            "for. Ask for fewer, or train with a greater task.test_mazes.",
        )
        return {name: x[:count] for name, x in self.held_out.sets["test"].items()}

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        return self.held_out.batches("diagnosis", batch_size)
