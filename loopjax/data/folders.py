"""Chooses the files of a folder that are its corpus: those of one format and one split.

A Hugging Face dataset declares its splits, in its card or in `save_to_disk`'s records.
"""

import contextlib
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from loopjax.data.files import open_text, read_json
from loopjax.data.formats import Caller, format_of, format_suffix, option_name, uncompressed_name
from loopjax.data.splits import Splits, as_asked, list_files, splits_by_name
from loopjax.errors import UserError, listing, require

_BESIDE_DATA = re.compile(
    r"""
    (readme|licen[sc]e)(\.\w+)? | dataset_infos?\.json
    | (copying|notice|changelog|citation|requirements)(\.(txt|md|cff))?
    | (checksums?|(md5|sha\d*)(sums?)?)(\.txt)? | .*\.(md5|sha\d+|crc)
    | .*(\.(bak|old|orig|tmp|swp|lock|incomplete|crdownload)|~)
    | (config|dataset_dict|manifest|meta(data)?|state|stats|tokenizer(_config)?)\.json
    | cache-\w+\.arrow
    """,
    re.IGNORECASE | re.VERBOSE,
)

CARD = "README.md"
SAVED_RECORDS = ("dataset_dict.json", "state.json")

_CONFIGS = re.compile(r"\s*---\n(?:(?!---).*\n)*configs:")
_DROP_ROWS = {"filters", "skiprows", "skipfooter", "nrows", "comment"}
_ROOT = "/loopjax-dataset"
_ROOT_IN_USE = threading.Lock()


def folder_splits(
    folder: Path,
    files: Sequence[Path],
    format: str,
    caller: Caller,
    subset: str = "",
    asked: str = "",
) -> Splits:
    declared = card_splits(folder, files, subset) if subset else None
    declared = declared or saved_splits(folder, set(files)) or card_splits(folder, files)
    if declared:
        return declared
    named = splits_by_name(folder, _of_one_format(folder, files, format, caller))
    return as_asked(folder, named, asked)


def choose_files(folder: Path, files: Sequence[Path], format: str, caller: Caller) -> list[Path]:
    """Those of a split's `files` to read, in order."""
    require(files, f"The dataset in {folder} is empty.")
    chosen = _of_one_format(folder, files, format, caller)
    originals: dict[Path, Path] = {}
    for file in chosen:
        if (other := originals.setdefault(file.with_name(uncompressed_name(file)), file)) != file:
            raise UserError(
                f"{folder} holds a file and a compressed copy of it "
                f"({list_files(folder, [other, file])}). Remove one, or name the files to read."
            )
    return chosen


def _outweighs(files: Sequence[Path], others: Sequence[Path]) -> bool:
    def size(files: Sequence[Path]) -> int:
        return sum(file.stat().st_size for file in files if file.exists())

    return len(files) > len(others) and size(files) > size(others)


def _of_one_format(folder: Path, files: Sequence[Path], format: str, caller: Caller) -> list[Path]:
    data = [file for file in files if not _BESIDE_DATA.fullmatch(file.name)]
    require(data, f"The folder {folder} holds no text files, only {list_files(folder, files)}.")
    formats = {file: format_of(file) for file in data}
    if format:
        heeded = (format, None) if format == "text" else (format,)
        if chosen := [file for file in data if formats[file] in heeded]:
            return chosen

    groups: dict[str, list[Path]] = {}
    for file, found in formats.items():
        # JSON Lines goes by both suffixes. Of other files, only the suffix tells what is alike.
        kind = "jsonl" if found == "json" else found or format_suffix(file)
        groups.setdefault(kind, []).append(file)
    if len(groups) == 1:
        return data
    tables = [group for group in groups.values() if formats[group[0]] not in (None, "text")]
    # Markdown beside a table describes it, but .txt files may be the corpus themselves.
    has_text = any(format_suffix(file) not in (".md", ".rst") for file in groups.get("text", ()))
    if len(tables) != 1 or has_text or any(_outweighs(g, tables[0]) for g in groups.values()):
        tables = [group for group in tables if "train" in splits_by_name(folder, group)]
    if len(tables) == 1 and not format:
        return tables[0]

    held = "; ".join(list_files(folder, group) for group in list(groups.values())[:8])
    option = f", or choose a format with {option_name('format', caller)}"
    raise UserError(
        f"The folder {folder} holds files of several kinds ({held}). Name the ones to read, "
        f"as in '{folder}/**/*{max(groups.values(), key=len)[0].suffix}'"
        f"{option if caller and not format else ''}."
    )


def card_splits(folder: Path, files: Sequence[Path], subset: str = "") -> Splits | None:
    """Those of `subset`, of the default subset, or of the only one that has any of `files`."""
    card = folder / CARD
    configs = _configs(card) if subset or card in files else {}
    if subset and not (subset == "default" and not configs):
        known = listing(configs, most=40) or "none"
        require(subset in configs, f"{card} has no subset '{subset}'. Its subsets are: {known}.")
        configs = {subset: configs[subset]}
    if not configs:
        return None
    with _in_memory(folder, files) as names:
        defaults = [name for name in configs if configs[name].get("default")] + ["default"]
        for name in defaults:
            if name in configs and (splits := _resolved(folder, configs[name], names)):
                return splits
        found = {name: _resolved(folder, config, names) for name, config in configs.items()}
    here = {name: splits for name, splits in found.items() if splits}
    first = next(iter(here.values()), None)
    if subset and configs[subset].keys() & {"data_files", "data_dir"}:
        require(first, f"{folder} has no file of the subset '{subset}'.")
    require(
        all(splits == first for splits in here.values()),
        f"{folder} holds several subsets ({listing(here, most=40)}), and none is the default. "
        "Name one as hf:NAME/CONFIG, or name its folder or its files.",
    )
    return first


def saved_splits(folder: Path, files: Collection[Path]) -> Splits | None:
    """The listed shards. `load_from_disk` would first copy a dataset in a bucket to the disk."""
    splits, state = (folder / name for name in SAVED_RECORDS)
    if splits in files:
        # A split that was not copied is no fault until it is asked for.
        names = map(str, read_json(splits).get("splits") or ())
        found = {name: own[""] for name in names if (own := saved_splits(folder / name, files))}
        require(found, f"{folder} holds none of the splits that its {splits.name} lists.")
        return found
    if state not in files or (listed := read_json(state).get("_data_files")) is None:
        return None
    try:
        shards = [folder / entry["filename"] for entry in listed]
    except (TypeError, KeyError):
        raise UserError(f"{state} is damaged. Save the dataset again.") from None
    for shard in shards:
        require(
            shard in files,
            f"{state} lists {shard.name!r}, which is not in {folder}. Copy the dataset again.",
        )
    return {"": shards}


def _configs(card: Path) -> dict[str, dict[str, Any]]:
    try:
        with open_text(card) as file:
            text = file.read(1 << 24)
    except UserError:  # The hub takes only UTF-8, so this is some other README.
        return {}
    if not _CONFIGS.match(text):  # Other folders are spared the import, which takes seconds.
        return {}
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
    except Exception as error:  # It passes on whatever its YAML parser raises.
        cause = listing([" ".join(str(error).split())])
        raise UserError(
            f"{card}: its header is not a dataset card's ({cause}). Correct it, or name the data "
            "files."
        ) from None
    return {str(name): config for name, config in configs.items()}


@contextlib.contextmanager
def _in_memory(folder: Path, files: Sequence[Path]) -> Iterator[dict[str, Path]]:
    """Empty files of the same names, so that `datasets` needs neither a bucket nor a download."""
    from fsspec.implementations.memory import MemoryFileSystem

    memory = MemoryFileSystem()
    names = {f"memory://{_ROOT}/{file.relative_to(folder).as_posix()}": file for file in files}
    with _ROOT_IN_USE:
        memory.pipe(dict.fromkeys(names, b""))
        try:
            yield names
        finally:
            for name in names:
                memory.rm_file(name)


def _resolved(folder: Path, config: dict[str, Any], names: dict[str, Path]) -> Splits:
    from datasets.data_files import resolve_pattern, sanitize_patterns

    inner = Path(str(config.get("data_dir") or ""))
    splits: Splits = {}
    if config.get("data_files") is None and inner.parts:
        inside = [file for file in names.values() if file.is_relative_to(folder / str(inner))]
        splits = splits_by_name(folder / str(inner), inside)
    for split, patterns in sanitize_patterns(config.get("data_files") or {}).items():
        for pattern in (str(inner / str(each)) for each in patterns):
            require(
                ":" not in pattern and not pattern.startswith("/"),
                f"{folder / CARD} names files outside its folder ({listing([pattern])}), and "
                "loopjax does not fetch such files. Give the paths of the data files instead of "
                "the dataset's folder.",
            )
            with contextlib.suppress(FileNotFoundError):
                found = resolve_pattern(pattern, f"memory://{_ROOT}")
                matched = sorted(names[each] for each in found)
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *matched]))
    if splits and (unread := sorted(_DROP_ROWS & config.keys())):
        raise UserError(
            f"{folder / CARD} leaves out rows by {listing(unread)}, and loopjax cannot apply "
            "that setting. To read every row instead, name the data files directly."
        )
    return splits
