"""Tells splits by their files' names, and which of them each use of the data takes.

The words are those of `datasets`. Its own rule would train on Test.jsonl, drop files that name no
split, and take unit-testing.md for a test set.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from loopjax.data.formats import format_of, uncompressed_name
from loopjax.errors import UserError, listing, require

# The files of each split. Those that belong to none are under "".
Splits = dict[str, list[Path]]
# "examples" are the few-shot examples of what is scored.
Use = Literal["training", "validation", "scoring", "examples"]

_WANTED: dict[Use, tuple[str, ...]] = {
    "training": ("train",),
    "validation": ("validation",),
    "scoring": ("validation", "test"),
    "examples": ("train",),
}
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def splits_by_name(folder: Path, files: Sequence[Path]) -> Splits:
    shards = {file: match[1] for file in files if (match := _SHARD.match(file.name))}
    # `push_to_hub` writes SPLIT-00000-of-00001.parquet, whatever the split is called.
    pushed = {file.parent for file, name in shards.items() if split_named_in(name)}
    pushed.add(folder / "data")
    paths = {file: file.relative_to(folder).parts for file in files}
    is_text = all(format_of(file) in (None, "text") for file in files)
    titles = _titles(paths.values()) if is_text else set()
    splits: Splits = {}
    for file, parts in paths.items():
        *folders, name = ("" if part in titles else part for part in parts)
        split = next(filter(None, map(split_named_in, folders)), "")
        if not split:
            split = shards[file] if file in shards and file.parent in pushed else ""
        splits.setdefault(split or split_named_in(name), []).append(file)
    return splits


def _titles(paths: Collection[Sequence[str]]) -> set[str]:
    """Names such as unit-testing.md, which lie among texts of no split and have no counterpart."""
    if all(any(map(split_named_in, path)) for path in paths):
        return set()
    by_other_words: dict[tuple[str, ...], set[str]] = {}
    for name in {name for path in paths for name in path}:
        words = _BETWEEN_WORDS.split(Path(uncompressed_name(Path(name))).stem.lower())
        if others := tuple(word for word in words if word and word not in _KEYWORDS):
            by_other_words.setdefault(others, set()).add(name)
    lone = (names for names in by_other_words.values() if len({*map(split_named_in, names)}) == 1)
    return set().union(*lone)


def split_named_in(name: str) -> str:
    """'validation' for 'c4-val.00.json', and '' for 'contest.txt'."""
    words = _BETWEEN_WORDS.split(name.lower())
    return "+".join(dict.fromkeys(_KEYWORDS[word] for word in words if word in _KEYWORDS))


def as_asked(folder: Path, splits: Splits, asked: str) -> Splits:
    """Of a split whose files go by several words, such as test and evaluation, those of `asked`."""
    split = _usual_name(asked)
    if not asked or split not in splits:
        return splits
    by_word: Splits = {}
    for file in splits[split]:
        parts = file.relative_to(folder).parts
        naming = next((part for part in parts if split_named_in(part) == split), "")
        for word in _KEYWORDS.keys() & _BETWEEN_WORDS.split(naming.lower()):
            by_word.setdefault(word, []).append(file)
    require(
        asked.lower() in by_word or asked in splits or len(by_word) < 2,
        f"The split '{asked}' is ambiguous in {folder}: no file has that name, and it could mean "
        f"any of these: {listing(sorted(by_word))}. Choose one, and give it as {folder}@SPLIT.",
    )
    return splits | {split: by_word.get(asked.lower(), splits[split])}


def choose_split(
    name: str, splits: Splits, asked: str, use: Use, may_be_held_out: bool = False
) -> str:
    """The one of `splits` that was asked for, or else that is for this use. "" is no split."""
    named = [split for split in splits if split]
    if not named:
        require(not asked, f"{name} has no splits. Name it without @{asked}.")
        return ""
    wanted = (asked,) if asked else _WANTED[use]
    alike: list[str] = []
    for each in wanted:
        same = [split for split in named if _usual_name(split) == _usual_name(each)]
        longer = [] if asked else [split for split in named if split_named_in(split) == each]
        if alike := [each] if each in splits else same or longer:
            break
    if "" in splits and wanted == ("train",):
        if not alike:  # As in the Pile: numbered shards, beside val.jsonl and test.jsonl.
            return ""
        loose = listing([file.name for file in splits[""]])
        require(
            asked or use == "examples",
            f"It is unclear which files to train on, because {name} holds both a train split and "
            f"files of no split ({loose}). Name {name}@{alike[0]} to read only the train split, "
            "or choose the files with a glob.",
        )
    if len(alike) == 1:
        return alike[0]
    if len(splits) == 1 and not asked:
        # A folder that holds one split may be named for it, but not train on what is held out.
        words = split_named_in(named[0])
        if use in ("validation", "scoring"):
            is_unfit = "train" in words
        else:
            is_unfit = not may_be_held_out and words in ("validation", "test")
        if not is_unfit:
            return named[0]
    lacks = f"split '{wanted[0]}'" if len(wanted) == 1 else "single held-out split to score"
    remedy = "Narrow the pattern to one" if is_glob(name) else f"Choose one as {name}@SPLIT"
    raise UserError(f"{name} has no {lacks}. Its splits are: {listing(named)}. {remedy}.")


def choose_matches(pattern: Path, matches: Sequence[Path], use: Use) -> Sequence[Path]:
    """Of a glob that spans several splits, those that are for this use."""
    if len(matches) < 2:
        return matches
    folder = next(parent for parent in pattern.parents if not is_glob(str(parent)))
    splits = splits_by_name(folder, matches)
    words = {match: split_named_in(split) for split, own in splits.items() for match in own}
    named = {*words.values()}
    for_training = {split for split in named if not split or "train" in split}
    if use in ("scoring", "examples"):
        is_mixed = len(splits) > 1 and any(not x or "train" in split_named_in(x) for x in splits)
        return splits[choose_split(str(pattern), splits, "", use)] if is_mixed else matches
    if len(named) < 2:
        return matches
    held_out = next(({x} for x in ("validation", "test") if x in named), {""})
    wanted = held_out if use == "validation" else for_training
    require(
        wanted & named,
        f"{pattern} matches several splits ({listing(sorted(named))}), and none is for {use}. "
        "Name the files to read.",
    )
    return [match for match in matches if words[match] in wanted]


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name))


def list_files(folder: Path, files: Sequence[Path]) -> str:
    return listing([str(file.relative_to(folder)) for file in files])


def _usual_name(split: str) -> str:
    return _KEYWORDS.get(split.lower(), split)
