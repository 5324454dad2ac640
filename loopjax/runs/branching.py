"""Starts a run's folder from a checkpoint of another run, which it only reads."""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopjax.errors import require
from loopjax.runs import metrics
from loopjax.runs.checkpoints import COMMIT_FILE, UNFINISHED_SUFFIX, digest
from loopjax.runs.folder import OWN_NAMES, RunFolder
from loopjax.runs.locations import PATH_KEYS, absolute, located
from loopjax.storage.paths import in_bucket, owning, remove_folder, write_whole

BLOCK_BYTES = 2**24
# In the record until training writes one with the branch's own keys.
AWAITS_KEYS = "awaits_keys"


def begin_branch(trunk: RunFolder, step: int, folder: RunFolder, has_keys: bool) -> bool:
    """Whether the branch is still at that step. One that has trained further is left as it is."""
    require(
        not folder.path.is_relative_to(trunk.checkpoints) and folder.path != trunk.path,
        f"A branch needs a folder of its own, and {folder.path} holds the original run. Name a "
        "new or empty folder.",
    )
    origin = {"run": str(trunk.path), "step": step, "checkpoint": digest(trunk.checkpoint(step))}
    with owning(folder.path):
        folder.require_free()
        if folder.record_file.exists() and not _has_origin(folder, origin):
            require(
                folder.record().get(AWAITS_KEYS),
                f"{folder.path} already holds another run, which did not begin from this "
                "checkpoint. Name a new or empty folder.",
            )
            _remove_copies(folder)
        if folder.newest_step() > step:
            return False
        dropped = (trunk.record()["branch"] or {}).get("dropped", [])
        own = {"branch": origin | {"dropped": dropped}, AWAITS_KEYS: has_keys}
        folder.write_record(_record_at(trunk, step) | own)
        if not folder.newest_step():
            _copy_files(trunk, step, folder)
    return True


def require_begun(folder: RunFolder) -> None:
    """Or it would train on as a plain copy of its trunk."""
    require(
        not (folder.record_file.exists() and folder.record().get(AWAITS_KEYS)),
        f"{folder.path} is a branch that was refused or stopped before its new settings were "
        "saved. Repeat `loopjax branch` with those settings, or name another folder.",
    )


def _has_origin(folder: RunFolder, origin: Mapping[str, Any]) -> bool:
    return origin.items() <= (folder.record()["branch"] or {}).items()


def _remove_copies(folder: RunFolder) -> None:
    for path in (folder.path / name for name in OWN_NAMES):
        if path.is_dir():
            remove_folder(path)
        else:
            path.unlink(missing_ok=True)


def _record_at(trunk: RunFolder, step: int) -> dict[str, Any]:
    """With the schedule under which the trunk went on from that step, whatever came later."""
    record = copy.deepcopy(dict(trunk.record()))
    sections, earlier = record["config"], record["earlier_settings"]
    for change in reversed(earlier):
        section, _, name = change["key"].partition(".")
        is_schedule = section in ("optimizer", "depth") or change["key"] == "train.steps"
        if change["until_step"] > step and is_schedule:
            sections[section][name] = change["value"]
    for key in PATH_KEYS:  # The branch may lie anywhere.
        section, name = key.split(".")
        sections[section][name] = absolute(
            key, located(key, sections[section][name], trunk.roots())
        )
    return record | {
        "earlier_settings": [change for change in earlier if change["until_step"] <= step],
        "scores_since": {name: min(since, step) for name, since in record["scores_since"].items()},
        "earlier_best": [],
        "kept": [],
    }


def _copy_files(trunk: RunFolder, step: int, folder: RunFolder) -> None:
    """The checkpoint comes last, and counts as one only when it is whole."""
    for name in set(OWN_NAMES) - {metrics.FILE, trunk.checkpoints.name}:
        if (trunk.path / name).exists():
            _copy(trunk.path / name, folder.path / name)
    has_rows = (trunk.path / metrics.FILE).exists()
    rows: list[Mapping[str, Any]] = [*metrics.read_metrics(trunk.path)] if has_rows else []
    write_whole(folder.path / metrics.FILE, metrics.as_lines(x for x in rows if x["step"] <= step))

    target = folder.checkpoints / str(step)
    partial = target if in_bucket(target) else target.with_name(target.name + UNFINISHED_SUFFIX)
    _copy(trunk.checkpoint(step), partial)
    if in_bucket(target):
        (target / COMMIT_FILE).write_bytes(b"")
    else:
        partial.rename(target)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for each in source.iterdir():
            if each.name != COMMIT_FILE or not in_bucket(target):
                _copy(each, target / each.name)
    elif in_bucket(target):
        with source.open("rb") as file:
            target.write_blocks(iter(lambda: file.read(BLOCK_BYTES), b""))  # type: ignore[attr-defined]
    else:
        with source.open("rb") as file, target.open("wb") as copied:
            shutil.copyfileobj(file, copied, BLOCK_BYTES)
