"""What a Hugging Face dataset says of its own files: in `save_to_disk`'s records, or its card."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from loopjax.data.files import open_text, read_json
from loopjax.data.options import listing
from loopjax.data.splits import Splits, splits_by_name
from loopjax.errors import UserError, require

_FRONT_MATTER = re.compile(r"\s*---\n(.*?\n)---", re.DOTALL)


def saved_splits(folder: Path, files: Collection[Path]) -> Splits | None:
    """The shards of a Dataset or a DatasetDict from `save_to_disk`, without its cached copies."""
    record = folder / "dataset_dict.json"
    if record not in files:
        shards = _saved_shards(folder, files)
        return None if shards is None else {"": shards}
    names = read_json(record).get("splits")
    if not (isinstance(names, list) and names):
        raise UserError(f"{record} lists no splits. Save the dataset again.")
    # A split that was not copied is no fault until it is asked for.
    found = {name: _saved_shards(folder / name, files) for name in map(str, names)}
    splits = {name: shards for name, shards in found.items() if shards is not None}
    require(splits, f"{folder} holds none of the splits that its {record.name} lists.")
    return splits


def card_splits(folder: Path, files: Sequence[Path]) -> Splits | None:
    """The splits that `configs` in the header of README.md declares, of the files that are here."""
    card = folder / "README.md"
    if card not in files:
        return None
    data = [file for file in files if file != card]
    try:
        configs = _card_configs(card)
        found = {c["config_name"]: _config_splits(folder, data, c) for c in configs}
        defaults = [c["config_name"] for c in configs if c.get("default")] + ["default"]
    except (TypeError, KeyError, AttributeError):
        raise UserError(
            f"{card}: `configs` is not a list of config_name and data_files, as the hub has it. "
            "Mend it, or name the data files."
        ) from None
    here = {name: splits for name, splits in found.items() if splits}
    if default := next((name for name in defaults if name in here), None):
        return here[default]
    first = next(iter(here.values()), None)
    require(
        all(splits == first for splits in here.values()),
        f"{folder} holds several subsets ({listing([str(name) for name in here])}), and none is "
        "the default. Name the folder of one, or its files.",
    )
    return first


def _saved_shards(folder: Path, files: Collection[Path]) -> list[Path] | None:
    record = folder / "state.json"
    listed = read_json(record).get("_data_files") if record in files else None
    if listed is None:
        return None
    try:
        shards = [folder / entry["filename"] for entry in listed]
    except (TypeError, KeyError):
        raise UserError(f"{record} is damaged. Save the dataset again.") from None
    for shard in shards:
        require(
            shard in files,
            f"{record} lists {shard.name!r}, which is not in {folder}. Copy the dataset again.",
        )
    return shards


def _card_configs(card: Path) -> Any:
    try:
        with open_text(card) as file:
            header = _FRONT_MATTER.match(file.read(1 << 24))
    except UserError:  # The hub takes only UTF-8, so this is some other README.
        return []
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return []
    from huggingface_hub.repocard import RepoCard

    try:
        return RepoCard(f"---\n{header[1]}---\n").data.to_dict()["configs"]
    except Exception as error:  # It passes on whatever its YAML parser raises.
        cause = listing([" ".join(str(error).split())])
        raise UserError(
            f"{card}: its header is not valid YAML ({cause}). Mend it, or name the data files."
        ) from None


def _config_splits(folder: Path, files: Sequence[Path], config: dict[str, Any]) -> Splits:
    base = folder / config.get("data_dir", "")
    inside = [file for file in files if file.is_relative_to(base)]
    declared = config.get("data_files")
    if declared is None:
        return splits_by_name(base, inside) if base != folder else {}
    splits: Splits = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            pattern = Path(path).parts
            if matched := [f for f in inside if _matches(f.relative_to(base).parts, pattern)]:
                splits.setdefault(str(split) or "train", []).extend(matched)
    return {split: list(dict.fromkeys(matched)) for split, matched in splits.items()}


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not parts and pattern in ((), ("**",))
    if pattern[0] == "**":
        return _matches(parts[1:], pattern) or _matches(parts, pattern[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
