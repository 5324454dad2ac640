"""A model's files by name, in a folder or on the Hugging Face hub."""

import difflib
import os
import re
from pathlib import Path

from loopjax.data.hub import FolderFiles, HubError, HubFiles
from loopjax.errors import UserError, require
from loopjax.storage.paths import as_path, in_bucket, local_path

CONFIG_FILE = "config.json"
# Where an export is assembled, inside its own folder.
STAGING = ".unfinished-export"

_CHOICES = "A model is a run folder, an export, a Hugging Face folder, or a hub name (OWNER/NAME)."


class ModelFiles:
    def __init__(self, source: str | os.PathLike) -> None:
        require(
            isinstance(source, str | os.PathLike) and os.fspath(source),
            f"{source!r} does not name a model. {_CHOICES}",
        )
        self.name, path = os.fspath(source), as_path(source)
        require(not path.is_file(), f"{path} is a file. Name the folder that holds {CONFIG_FILE}.")
        self.folder = path if path.is_dir() else None
        if self.folder is None and not _may_be_hub_name(source):
            raise UserError(f"{_no_folder(path)} {_CHOICES}")

        self.source = FolderFiles(path) if self.folder else HubFiles(self.name, CONFIG_FILE)
        config = self.find(CONFIG_FILE)
        if config is None:
            require(
                not (path / STAGING).exists(),
                f"{path} holds an unfinished export. Wait, or delete it and export again.",
            )
            raise UserError(f"{self.name} has no {CONFIG_FILE}. {_CHOICES}")
        self.config = config

    def find(self, name: str) -> Path | None:
        """The file, downloaded if it is on the hub, or None if the model has no such file."""
        try:
            return self.source.find(name)
        except HubError as error:
            if name != CONFIG_FILE:
                raise
            raise UserError(
                f"{_no_folder(Path(self.name))} Nor did the Hugging Face hub give a model of that "
                f"name ({error.cause}). {_CHOICES}"
            ) from None


def _may_be_hub_name(source: str | os.PathLike) -> bool:
    """`runs/typo` has the form of a hub name, but is a path if there is a folder `runs`."""
    match = isinstance(source, str) and re.fullmatch(r"(?:(\w[\w.-]*)/)?\w[\w.-]*", source)
    return bool(match and not (match[1] and os.path.isdir(match[1])))


def _no_folder(path: Path) -> str:
    is_bucket = in_bucket(path) and str(path).count("/") == 2
    siblings = [] if is_bucket else [sibling.name for sibling in path.parent.glob("*/")]
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    hint = f" Did you mean {path.parent / nearest[0]}?" if nearest else ""
    return f"The folder {path} does not exist.{hint}"


def names_a_model(source: object) -> bool:
    """As against a config."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if name is None or re.search(r"\.py(:\w*)?$", name):
        return False
    return "/" in name or (local_path(name) / CONFIG_FILE).exists()
