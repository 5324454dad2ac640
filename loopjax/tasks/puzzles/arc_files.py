"""Reads ARC's tasks: one in a file, several by name, or Kaggle's challenges and solutions."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from loopjax.data.files import read_json_value
from loopjax.data.sources import Names, Source, split_names
from loopjax.errors import UserError, listing, require
from loopjax.storage.paths import as_path, matching
from loopjax.tasks.puzzles.origins import InMemory, Origin

log = logging.getLogger("loopjax")

COLOURS = 10
Grid = Int[np.ndarray, "_rows _columns"]

_CHALLENGES = re.compile(r"challenges(?=\.json(\.\w+)?$)")
_SOLUTIONS = re.compile(r"solutions(?=\.json(\.\w+)?$)")
_SUBMISSION = re.compile(r"(sample_)?submission\.json")
# Kaggle's `test` has no solutions, so it is held out only where nothing else is.
_HELD_OUT = [re.compile(rf"(?<![a-z]){x}(?![a-z])") for x in ("(evaluation|validation)", "test")]
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")


class GridPair(NamedTuple):
    place: str
    # A digest of its task's demonstrations, whatever their order.
    task: str
    # A digest of them as they stand in the file.
    as_written: str
    is_test: bool
    given: Grid
    answer: Grid | None


class NamedTask(NamedTuple):
    place: str
    name: str
    examples: list[GridPair]


def kaggle_split(names: Names, held_out: bool) -> list[str]:
    """`names`, with each folder or glob that holds Kaggle's files replaced by those of a split."""
    return [file for name in split_names(names) for file in _of_split(name, held_out) or [name]]


def _of_split(name: str, held_out: bool) -> list[str]:
    path = as_path(name)
    if path.is_file():
        return []
    found = sorted(path.iterdir()) if path.is_dir() else matching(path)
    files = [x for x in found if re.fullmatch(r"[^.].*\.json(\.(gz|bz2|xz|zstd?))?", x.name)]
    if not any(_CHALLENGES.search(file.name) for file in files):
        return []
    files = [file for file in files if not _SUBMISSION.fullmatch(file.name)]
    scored = [[file for file in files if split.search(file.name)] for split in _HELD_OUT]
    others = [file for file in files if not any(file in split for split in scored)]
    if not any(scored) and not any(_TRAINING.search(file.name) for file in files):
        return []  # Their folders may name their splits.
    chosen = [str(file) for file in (next(filter(None, scored), []) if held_out else others)]
    if chosen:
        log.info("Reading for %s: %s.", name, listing(chosen))
    return chosen


def read_arc_tasks(sources: Sequence[Origin], size: int, solutions: bool = True) -> list[NamedTask]:
    """With `solutions`, each of Kaggle's files of challenges takes those that belong to it."""
    tasks: list[NamedTask] = []
    named = [source.path for source in sources if isinstance(source, Source)]
    unused = {path for path in named if solutions and _SOLUTIONS.search(path.name)}
    for source in sources:
        if isinstance(source, InMemory):
            for number, content in enumerate(source.items, 1):
                tasks += _tasks_in(content, f"Puzzle {number}", str(number), size)
            continue
        path = source.path
        if _SUBMISSION.fullmatch(path.name) and len(sources) > 1:
            log.info("Leaving out %s, which holds no tasks.", source)
            continue
        content = read_json_value(path)
        if _SOLUTIONS.search(path.name) and _holds_solutions(content):
            continue
        unused.discard(path)
        own = list(_tasks_in(content, str(source), path.name.partition(".json")[0], size))
        if solutions and (file := _solutions_of(path, named)):
            unused = {path for path in unused if path.resolve() != file.resolve()}
            own = _with_solutions(own, file, size)
        tasks += own
    if unused:
        challenges = _SOLUTIONS.sub("challenges", min(unused).name)
        raise UserError(
            f"{min(unused)} holds only solutions, without the tasks that they solve. "
            f"Also give the file that holds those tasks, {challenges}."
        )
    return tasks


def _holds_solutions(content: Any) -> bool:
    is_by_name = isinstance(content, dict) and "train" not in content
    return is_by_name and not any(isinstance(value, dict) for value in content.values())


def _solutions_of(challenges: Path, named: Sequence[Path]) -> Path | None:
    """The file beside it, or else one of that name which was given."""
    if not _CHALLENGES.search(challenges.name):
        return None
    beside = challenges.parent / _CHALLENGES.sub("solutions", challenges.name)
    if beside.exists():
        return beside
    stem = beside.name.partition(".json")[0]
    alike = [path for path in named if path.name.partition(".json")[0] == stem]
    return alike[0] if len(alike) == 1 else None


def _with_solutions(tasks: Sequence[NamedTask], file: Path, size: int) -> list[NamedTask]:
    solutions = read_json_value(file)
    require(
        _holds_solutions(solutions),
        f"{file} must be an object with a list of output grids under each task's name.",
    )
    solved = []
    for task in tasks:
        shown = [example for example in task.examples if not example.is_test]
        tests, grids = task.examples[len(shown) :], solutions.get(task.name)
        require(
            isinstance(grids, list) and len(grids) == len(tests),
            f"{file} must have a list of {len(tests)} grid(s) under '{task.name}', one for each "
            f"test of {task.place}.",
        )
        for number, (test, grid) in enumerate(zip(tests, grids, strict=True)):
            place = f"{file}, task {task.name}: solution {number + 1}"
            answer = _checked(grid, place, size)
            require(
                test.answer is None or np.array_equal(test.answer, answer),
                f"{place} differs from the output in {test.place}. Correct one of them.",
            )
            tests[number] = test._replace(answer=answer)
        solved.append(task._replace(examples=shown + tests))
    return solved


def _tasks_in(content: Any, place: str, name: str, size: int) -> Iterator[NamedTask]:
    """`content` is one task, which is called `name`, or an object with a task under each name."""
    if isinstance(content, dict) and content and not {"train", "test"} & content.keys():
        for key, task in content.items():
            own = f"{place}, task {key}"
            yield NamedTask(own, key, _examples(own, task, size))
    else:
        yield NamedTask(place, name, _examples(place, content, size))


def _examples(place: str, task: Any, size: int) -> list[GridPair]:
    require(
        isinstance(task, dict)
        and all(isinstance(task.get(part), list) for part in ("train", "test"))
        and task["train"],
        f"{place}: an ARC task is an object with a list of pairs under 'train' and under 'test'.",
    )
    pairs = []
    for part in ("train", "test"):
        for number, pair in enumerate(task[part], 1):
            own, pair = f"{place}, {part} {number}", pair if isinstance(pair, dict) else {}
            given = _checked(pair.get("input"), f"{own}: the input", size)
            known = part == "train" or pair.get("output") is not None
            answer = _checked(pair.get("output"), f"{own}: the output", size) if known else None
            pairs.append((own, part == "test", given, answer))
    shown = sorted({json.dumps([pair["input"], pair["output"]]) for pair in task["train"]})
    digests = _digest("".join(shown)), _digest(json.dumps(task["train"], sort_keys=True))
    return [GridPair(own, *digests, is_test, a, b) for own, is_test, a, b in pairs]


def task_place(place: str) -> str:
    """That of the task, from that of one of its pairs."""
    return place.rpartition(", ")[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checked(grid: Any, name: str, size: int) -> Grid:
    require(
        isinstance(grid, list)
        and grid
        and all(isinstance(line, list) and 0 < len(line) == len(grid[0]) for line in grid)
        and all(type(x) is int and 0 <= x < COLOURS for line in grid for x in line),
        f"{name} must be a list of equally long rows of colours from 0 to 9.",
    )
    require(
        max(len(grid), len(grid[0])) <= size,
        f"{name} is {len(grid)} x {len(grid[0])}, and task.size is {size}. Raise task.size.",
    )
    return np.array(grid, np.uint8)
