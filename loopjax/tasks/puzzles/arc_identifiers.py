"""Which ARC task each of a model's identifiers stands for. It is stored beside the weights."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path

from loopjax.data.files import read_json_value
from loopjax.errors import require
from loopjax.storage.formats import Format
from loopjax.storage.paths import write_whole
from loopjax.tasks.puzzles.arc_files import GridPair

FILE = "arc_tasks.json"
FORMAT = Format("loopjax.arc_tasks", 1, "a list of a model's ARC tasks", "Restore it.")


@dataclasses.dataclass(frozen=True)
class ArcIdentifiers:
    """Task number n has the identifiers from `n * views`, whose colours `seed` decides."""

    # A digest of each task's demonstrations. There are none if the model's could not be found.
    tasks: tuple[str, ...]
    views: int
    seed: int

    @property
    def count(self) -> int:
        return len(self.tasks) * self.views

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {task: number for number, task in enumerate(self.tasks)}

    def first_of(self, example: GridPair) -> int:
        """The identifier of its task's first view. A task may also be listed as it is written."""
        number = self._numbers.get(example.as_written, self._numbers.get(example.task, -1))
        require(
            number >= 0,
            f"{example.place}: the model has no identifier for this task, because it was not "
            "trained on the task's demonstrations. To answer the task, first train the model "
            "further: set init.source to this model, and add the task's file to data.valid.",
        )
        return number * self.views

    def with_tasks_of(self, examples: Iterable[GridPair]) -> "ArcIdentifiers":
        """New tasks come last, so no identifier moves."""
        ordered = sorted(examples, key=lambda example: example.as_written)
        tasks = dict.fromkeys([*self.tasks, *(example.task for example in ordered)])
        return dataclasses.replace(self, tasks=tuple(tasks))

    def agrees_with(self, other: "ArcIdentifiers") -> bool:
        """A task's first view changes nothing, so the seed matters only for further ones."""
        same_colours = self.views == 1 or self.seed == other.seed
        return (self.tasks, self.views) == (other.tasks, other.views) and same_colours

    def require_found(self, model: str) -> None:
        require(
            self.tasks,
            f"{model} has no {FILE}, and the files of its data.train and data.valid have moved or "
            "changed since it was trained, so its identifiers cannot be matched to tasks. Restore "
            "them.",
        )

    def save(self, folder: Path) -> None:
        record = FORMAT.marked(views=self.views, seed=self.seed, tasks=self.tasks)
        write_whole(folder / FILE, json.dumps(record, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path, count: int | None = None) -> "ArcIdentifiers":
        """`count` is the number of identifiers that the model has."""
        record = FORMAT.checked(read_json_value(path), path)
        tasks, views, seed = (record.get(key) for key in ("tasks", "views", "seed"))
        require(
            isinstance(tasks, list)
            and all(isinstance(task, str) for task in tasks)
            and all(type(number) is int and number >= 0 for number in (views, seed))
            and len(tasks) == len(set(tasks)),
            f"{path} is damaged. Restore it.",
        )
        found = cls(tuple(record["tasks"]), record["views"], record["seed"])
        require(
            count in (None, found.count),
            f"{path} lists {found.count:,} identifiers, and its model has {count}. Restore it.",
        )
        return found
