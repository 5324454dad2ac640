"""Finds the files behind a task's path, and joins PIQA's labels to its rows."""

import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

from loopjax.data.files import COMPRESSIONS, open_text
from loopjax.errors import UserError, require
from loopjax.evaluation.benchmarks.rows import Row, read_rows
from loopjax.storage.paths import map_paths, matching

_COMPRESSED = "|".join(map(re.escape, COMPRESSIONS))
_DATA_FILE = re.compile(rf"\.(parquet|jsonl?({_COMPRESSED})?)$", re.IGNORECASE)
_METADATA_FILES = ("config.json", "dataset_info.json", "dataset_infos.json", "state.json")
_SPLIT = re.compile(r"(?<![a-z])(train|dev|val|valid|validation|test)(?![a-z])")


def find_task_files(task: str, path: Path) -> list[Path]:
    """One file or a glob of shards; for `math` and `olmes`, also a folder."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        matches = _only_files(matching(path))
        require(matches, f"No file is at or matches {path}. Check the path given for '{task}'.")
        return matches
    files = _data_files(path)
    if task == "olmes":
        files = [file for file in files if "requests" in file.name]
    wanted = "requests.jsonl" if task == "olmes" else "JSON, JSON Lines or Parquet"
    require(files, f"The folder {path} holds no {wanted} file for '{task}'.")
    if task == "math":
        _require_one_split(path, files)
    elif task != "olmes":
        names = ", ".join(str(file.relative_to(path)) for file in files[:8])
        raise UserError(f"{path} is a folder. Give '{task}' one file from it, such as: {names}.")
    return files


def read_task_rows(task: str, path: Path) -> list[Row]:
    read = _piqa_rows if task == "piqa" else read_rows
    contents = map_paths(lambda file: list(read(file)), find_task_files(task, path))
    rows = [row for content in contents for row in content]
    require(rows, f"{path} holds no rows.")
    return rows


def _only_files(paths: list[Path]) -> list[Path]:
    return list(compress(paths, map_paths(lambda path: path.is_file(), paths)))


def _data_files(folder: Path) -> list[Path]:
    named = [
        file
        for file in sorted(folder.rglob("*"))
        if _DATA_FILE.search(file.name)
        and file.name not in _METADATA_FILES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    return _only_files(named)


def _require_one_split(folder: Path, files: list[Path]) -> None:
    splits = {
        split for file in files for split in _SPLIT.findall(str(file.relative_to(folder)).lower())
    }
    require(
        len(splits) < 2,
        f"{folder} holds several splits ({', '.join(sorted(splits))}). Give the folder of one, "
        "or a glob such as 'FOLDER/*/test-*.parquet'.",
    )


def _piqa_rows(path: Path) -> Iterator[Row]:
    """The publisher keeps the labels of `valid.jsonl` in `valid-labels.lst`, one a line."""
    rows = list(read_rows(path))
    if not rows or any("label" in row.fields for row in rows):
        yield from rows
        return
    rows[0].text("sol1")  # Another task's file should not be reported as lacking labels.
    labels_path = path.with_name(f"{_DATA_FILE.sub('', path.name)}-labels.lst")
    require(
        labels_path.is_file(),
        f"{path} is unlabelled and {labels_path.name} is not beside it. Put it there; "
        "PIQA's test split has no public labels, so use the validation split.",
    )
    with open_text(labels_path) as file:
        labels = [
            Row({"label": text}, f"{labels_path}, line {line}").gold("label", range(2))
            for line, text in enumerate(file, 1)
            if text.strip()
        ]
    require(
        len(labels) == len(rows),
        f"{labels_path} has {len(labels)} labels but {path} has {len(rows)} rows. "
        "They must pair line by line.",
    )
    for row, label in zip(rows, labels, strict=True):
        yield Row({**row.fields, "label": label}, row.place)
