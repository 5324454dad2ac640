"""Turns what a user names (files, folders, globs, datasets) into a list of things to read."""

import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Literal, cast

from loopjax.data.files import COMPRESSIONS, LFS_POINTER, lfs_pointer
from loopjax.data.folders import choose_files, folder_splits
from loopjax.data.formats import (
    BINARY_FORMATS,
    FORMATS,
    Caller,
    FileFormat,
    buried_format,
    describe_kinds,
    format_of,
    format_suffix,
    option_name,
)
from loopjax.data.hub import HUB, Listing, list_dataset
from loopjax.data.splits import Splits, Use, choose_matches, choose_split, is_glob, list_files
from loopjax.data.store import TOKENS_FILE, is_store
from loopjax.errors import UserError, counted, listing, require
from loopjax.storage.paths import as_path, in_bucket, map_paths, matching

logger = logging.getLogger("loopjax")

BUILTIN = "builtin:python"
TFDS = "tfds:"
# So many files of a source may each be a text in its own right. More are shards, or documents.
FEW_FILES = 20

Kind = FileFormat | Literal["tfds", "builtin", "store"]
Names = str | os.PathLike | Sequence[str | os.PathLike]

_SYSTEM_FILE = re.compile(r"\..*|__pycache__|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini")
_ARCHIVES = (".tar", ".tgz", ".zip", ".7z", ".rar", ".lz4", ".br")
_LONGEST_LFS_POINTER = 1024
_TFDS_FILES = ("dataset_info.json", "features.json")


@dataclass(frozen=True)
class Source:
    """One file, prepared folder or dataset."""

    kind: Kind
    name: str
    split: str = ""
    # Whose options a message about this source may advise.
    caller: Caller = field(default=None, compare=False)

    @property
    def path(self) -> Path:
        return as_path(self.name)

    @property
    def is_tokenized(self) -> bool:
        return self.kind in ("bin", "store")

    def stamp(self) -> list[object]:
        """Changes whenever the content does, and is found without reading it."""
        if self.kind == "builtin":
            return [sys.version]
        path = self.path / _TFDS_FILES[0] if self.kind == "tfds" else self.path
        status = path.stat()
        times = [status.st_mtime_ns, status.st_ctime_ns]
        return [str(path.resolve()), self.split, status.st_size, *times, self.kind]

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return f"{self.name}@{self.split}" if self.split else self.name


def split_names(names: Names) -> tuple[str, ...]:
    """A string is comma-separated, unless it names something as it stands."""
    if isinstance(names, os.PathLike):
        return (str(names),)
    if not isinstance(names, str):
        return tuple(map(str, names))
    if os.path.exists(os.path.expanduser(names)):
        return (names,)
    return tuple(name.strip() for name in names.split(",") if name.strip())


def find_sources(
    names: Names,
    *,
    validation: bool = False,
    format: str = "",
    caller: Caller = None,
    quiet: bool = False,
) -> list[Source]:
    """In the order named, and by path within a folder or glob.

    Unless `quiet`, it logs what it takes from each folder and glob, and what it leaves.
    """
    finder = Finder("validation" if validation else "training", format, caller, quiet)
    return finder.find_all(names)


def by_file(sources: Sequence[Source]) -> list[list[Source]]:
    """The runs of one name's files whose tokens are counted apart: each file, if they are few."""
    if len(sources) <= FEW_FILES:
        return [[source] for source in sources]
    return [list(run) for _, run in groupby(sources, lambda each: each.is_tokenized and each)]


def without_split(name: str) -> tuple[str, str]:
    """The two parts of FOLDER@SPLIT or DATASET@SPLIT. A name that exists as it stands has none."""
    if name.startswith((HUB, TFDS)):
        dataset, _, split = name.partition("@")
        return dataset, split
    folder, _, split = name.rpartition("@")
    if not folder or not re.fullmatch(r"[\w.+-]+", split):
        return name, ""
    has_split = not as_path(name).exists() and as_path(folder).is_dir()
    return (folder, split) if has_split else (name, "")


@dataclass(frozen=True)
class Finder:
    """Finds the sources for one use. `keep` narrows a folder's files before any is chosen."""

    use: Use
    format: str = ""
    caller: Caller = None
    quiet: bool = False
    keep: Callable[[list[Path]], list[Path]] = list

    def find_all(self, names: Names) -> list[Source]:
        return [source for name in split_names(names) for source in self.find(name)]

    def find(self, name: str) -> list[Source]:
        if name == BUILTIN:
            return [Source("builtin", name)]
        require(name, "A source's name is empty. Name a file, a folder or a glob.")
        name, split = without_split(name)
        if name.startswith(TFDS):
            return [self._tfds(name, split)]
        if name.startswith(HUB):
            return self._of_folder(name, split)
        path = as_path(name)
        if path.exists():
            return self._at(path, split)
        looked = "" if in_bucket(path) else f" (looked in {Path.cwd()})"
        require(is_glob(name), f"{name} does not exist{looked}.")
        matches = matching(path)
        require(matches, f"The pattern {name} matches nothing{looked}.")
        # `corpus/**` matches folders as well as what is in them: the outermost match is enough.
        matched = set(matches)
        outermost = [match for match in matches if matched.isdisjoint(match.parents)]
        chosen = choose_matches(path, outermost, self.use)
        sources = [source for found in map_paths(self._at, chosen) for source in found]
        self._say(f"Reading {_described(sources)} for {name}: {listing([*map(str, sources)])}.")
        if left := [str(match) for match in sorted({*outermost} - {*chosen})]:
            self._say(f"Leaving out {counted(len(left), 'file')} of other splits: {listing(left)}.")
        return sources

    def training_split_beside(self, name: str) -> str | None:
        """FOLDER@train, if `name` is a folder or a dataset that has it, or one of its splits."""
        name, _ = without_split(name)
        splits: Collection[str] = ()
        if name.startswith(HUB):
            splits = self._listed(name)[1]
        elif name.startswith(TFDS) or _is_tfds(as_path(name)):
            splits = _tfds_splits(name)[1]
        elif as_path(name).is_dir() and not is_store(as_path(name)):
            splits = self._listed(name)[1]
        return f"{name}@train" if "train" in splits else None

    def _at(self, path: Path, split: str = "") -> list[Source]:
        if not path.is_dir():
            if path.name == TOKENS_FILE and is_store(path.parent):
                return [Source("store", str(path.parent))]
            return [self._file(path)]
        if is_store(path):
            require(not split, f"{path} is a prepared folder. Name it without @{split}.")
            return [Source("store", str(path))]
        if _is_tfds(path):
            return [self._tfds(str(path), split)]
        return self._of_folder(str(path), split)

    def _of_folder(self, name: str, split: str) -> list[Source]:
        listed, splits = self._listed(name, split)
        folder = listed.folder
        split = choose_split(name, splits, split, self.use, may_be_held_out=self.caller != "train")
        chosen = choose_files(folder, splits[split], self.format, self.caller)
        for file in chosen:  # An archive, say, is refused before it is downloaded.
            self._format_of(file)
        listed.download(chosen)
        sources = map_paths(self._file, chosen)
        whole = f"the split {listing([split])} of {name}" if split else name
        self._say(f"Reading {_described(sources)} from {whole}: {list_files(folder, chosen)}.")
        if left := sorted({*listed.files} - {*chosen}):
            self._say(
                f"Leaving out {counted(len(left), 'file')} of {name}: {list_files(folder, left)}."
            )
        return sources

    def _listed(self, name: str, asked: str = "") -> tuple[Listing, Splits]:
        if name.startswith(HUB):
            listed = list_dataset(name)
            files = [x for x in listed.files if not is_system_file(x, listed.folder)]
        else:
            files = sorted(self._walk(as_path(name)))
            listed = Listing(as_path(name), files)
        files = self.keep(files)
        require(files, f"The folder {name} holds no text files.")
        splits = folder_splits(listed.folder, files, self.format, self.caller, listed.subset, asked)
        return replace(listed, files=files), splits

    def _walk(self, folder: Path) -> Iterator[Path]:
        try:
            entries = [path for path in folder.iterdir() if not _SYSTEM_FILE.fullmatch(path.name)]
        except OSError as error:
            raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
        for entry, is_folder in zip(entries, map_paths(lambda e: e.is_dir(), entries), strict=True):
            if not is_folder:
                yield entry
            elif _is_tfds(entry):
                raise UserError(f"{folder} holds a TFDS dataset. Name its own folder, {entry}.")
            elif is_store(entry):
                self._say(f"Not reading the prepared folder {entry} as text.")
            else:
                yield from self._walk(entry)

    def _file(self, path: Path) -> Source:
        require(path.exists(), f"{path} is a link to a file that does not exist.")
        require(path.is_file(), f"{path} is a pipe or a device. Save its text to a file.")
        size = path.stat().st_size
        require(size, f"{path} is empty. Remove it, or name the files to use.")
        if size <= _LONGEST_LFS_POINTER and _is_lfs_pointer(path):
            raise lfs_pointer(path)
        format = self._format_of(path)
        require(
            format not in BINARY_FORMATS or path.suffix.lower() not in COMPRESSIONS,
            f"{path} is read in place, so it cannot be compressed. Decompress it first.",
        )
        return Source(format, str(path), caller=self.caller)

    def _format_of(self, path: Path) -> FileFormat:
        require(format_suffix(path) not in _ARCHIVES, f"{path} is an archive. Unpack it first.")
        named = format_of(path)
        # A text format says nothing of a binary file, so the two can be named side by side.
        if self.format and (self.format in BINARY_FORMATS or named not in BINARY_FORMATS):
            return cast(FileFormat, self.format)
        if not named and (buried := buried_format(path)):
            remedy = f"Give it the suffix .{buried}, or .txt for plain text"
            if self.caller:
                remedy = f"Set {option_name('format', self.caller)} to {buried}, or to text"
            raise UserError(
                f"{path} may hold {FORMATS[buried]}, but its name does not end in a known suffix, "
                f"so loopjax cannot tell how to read it. {remedy}."
            )
        return named or "text"

    def _tfds(self, name: str, split: str) -> Source:
        folder, splits = _tfds_splits(name)
        split = choose_split(name, splits, split, self.use, may_be_held_out=False)
        self._say(f"Reading the split {split} of {folder}.")
        return Source("tfds", str(folder), split, self.caller)

    def _say(self, message: str) -> None:
        if not self.quiet:
            logger.info("%s", message)


def _described(sources: Sequence[Source]) -> str:
    return f"{counted(len(sources), 'file')} of {describe_kinds(source.kind for source in sources)}"


def _is_lfs_pointer(path: Path) -> bool:
    try:
        return path.read_bytes().startswith(LFS_POINTER.encode())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def is_system_file(file: Path, folder: Path) -> bool:
    return any(map(_SYSTEM_FILE.fullmatch, file.relative_to(folder).parts))


def _tfds_splits(name: str) -> tuple[Path, Splits]:
    from loopjax.data import tfds

    dataset = name.removeprefix(TFDS)
    folder = as_path(dataset) if _is_tfds(as_path(dataset)) else tfds.prepared_folder(dataset)
    return folder, {split: [] for split in tfds.splits_in(folder)}


def _is_tfds(folder: Path) -> bool:
    return all((folder / name).exists() for name in _TFDS_FILES)


def scored_sources(names: Names) -> list[Source]:
    """A folder, a dataset or a glob gives a held-out split. A file or FOLDER@SPLIT is as given."""
    return Finder("scoring").find_all(names)


def training_split_beside(name: str, format: str = "") -> str | None:
    """FOLDER@train, if `name` is a folder or a dataset that has it, or one of its splits."""
    if len(split_names(name)) > 1:
        return None
    return Finder("examples", format, quiet=True).training_split_beside(name)
