"""Finds the files that a run's settings name, from any working directory."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loopjax.data.sources import HUB, split_names
from loopjax.storage.paths import in_bucket

# The keys that name inputs. A run knows those by their content, so the names may change.
PATH_KEYS = (
    "data.train",
    "data.valid",
    "data.answers",
    "data.tokenizer",
    "init.source",
    "train.teacher",
    "eval.tasks",
)


def absolute(key: str, value: Any) -> Any:
    """`value`, with the working directory before each path that it has."""
    return located(key, value, [Path.cwd()], keep_here=False)


def located(key: str, value: Any, roots: Sequence[Path], keep_here: bool = True) -> Any:
    """`value`, with each relative path under the first of `roots` that has it."""
    if not value:
        return value
    if key == "eval.tasks":
        entries = [entry.partition("=") for entry in ([value] if type(value) is str else value)]
        found = tuple(f"{name}={_under(path, roots, keep_here)}" for name, _, path in entries)
        return value if found == tuple(map("".join, entries)) else found
    if key not in ("data.train", "data.valid", "data.answers"):
        return value if value == "bytes" else _under(os.fspath(value), roots, keep_here)
    names = split_names(value)
    found = tuple(_under(name, roots, keep_here) for name in names)
    return value if found == names else found


def same_place(first: Any, second: Any) -> bool:
    """Whether two values of such a key name the same files."""

    def places(value: Any) -> list[str]:
        return [x if x.startswith(HUB) else os.path.abspath(x) for x in split_names(value)]

    return places(first) == places(second)


def _under(name: str, roots: Sequence[Path], keep_here: bool) -> str:
    """A name that is no relative path, such as a hub's, is found nowhere and stays as it is."""
    scheme, path = ("tfds:", name.removeprefix("tfds:")) if name.startswith("tfds:") else ("", name)
    if os.path.isabs(path) or in_bucket(path) or name.startswith(HUB):
        return name
    for root in roots:
        is_there = any((root / each).exists() for each in (path, path.rpartition("@")[0] or path))
        if is_there or any(glob.iglob(path, root_dir=root, recursive=True)):
            return name if keep_here and root == Path.cwd() else f"{scheme}{root / path}"
    return name
