"""The files of a model, a tokenizer or a dataset by name, in a folder or on Hugging Face's hub."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loopjax.data.folders import CARD, SAVED_RECORDS
from loopjax.errors import UserError, require

logger = logging.getLogger("loopjax")

HUB = "hf:"

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/[^/]+)?)?")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})")


class FolderFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        require(
            path.exists() or not path.is_symlink(),
            f"{path} is a link to a file that does not exist. Copy the model with its links "
            "followed (cp -rL).",
        )
        return path if path.is_file() else None

    find_optional = find

    def names_in(self, folder: str) -> list[str]:
        path = self.folder / folder
        return sorted(f"{folder}/{file.name}" for file in path.iterdir()) if path.is_dir() else []


class HubError(UserError):
    def __init__(self, repository: str, name: str, error: Exception) -> None:
        self.cause, self.is_absent = str(error).strip().partition("\n")[0], _is_absent(error)
        super().__init__(
            f"The Hugging Face hub did not give {name} of {repository} ({self.cause}). Try "
            "again, or set HF_HUB_OFFLINE=1 to use only what is already downloaded."
        )


class HubFiles:
    """`required` is the file without which there is no such model."""

    def __init__(self, repository: str, required: str) -> None:
        self.repository, self._required = repository, required
        self._failure: HubError | None = None

    def download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, name))
        except Exception as error:  # The hub's errors and its HTTP client's share no base.
            raise HubError(self.repository, name, error) from None

    def find(self, name: str) -> Path | None:
        """The file, downloaded, or None if the hub has no such file."""
        try:
            return self.download(name)
        except HubError as error:
            if name == self._required or not error.is_absent:
                raise
            return None

    def find_optional(self, name: str) -> Path | None:
        """`find` for a file that most models lack: a downloaded one still loads with no network."""
        from huggingface_hub import try_to_load_from_cache

        if self._failure is None:
            try:
                return self.find(name)
            except HubError as error:
                self._failure = error  # Each further try would take as long.
        cached = try_to_load_from_cache(self.repository, name)
        if cached is None:  # It may hold a template or an end token, for all that the cache knows.
            raise self._failure
        return Path(cached) if isinstance(cached, str) else None

    def names_in(self, folder: str) -> list[str]:
        from huggingface_hub import is_offline_mode, list_repo_files

        if self._failure or is_offline_mode():
            return FolderFiles(self.download(self._required).parent).names_in(folder)
        try:
            names = list_repo_files(self.repository)
        except Exception as error:
            raise HubError(self.repository, "the list of files", error) from None
        return sorted(name for name in names if name.startswith(f"{folder}/"))


Files = FolderFiles | HubFiles


def _is_absent(error: Exception) -> bool:
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, EntryNotFoundError)
    # A failed connection says nothing of whether the file exists; offline, the cache does.
    # A mirror's plain 404 is raised as a failed connection too.
    response = getattr(error.__cause__, "response", None)
    return is_offline_mode() or getattr(response, "status_code", None) == 404


@dataclass(frozen=True)
class Listing:
    """A folder's files. With a `repository`, it is the hub's cache, which may not have them yet."""

    folder: Path
    files: list[Path]
    subset: str = ""
    repository: str = ""

    def download(self, files: Sequence[Path]) -> None:
        if not self.repository:
            return
        if absent := [file for file in files if not file.exists()]:
            logger.info("Downloading %s of the files of %s.", len(absent), self.repository)
            names = [glob.escape(file.relative_to(self.folder).as_posix()) for file in absent]
            try:
                _snapshot(self.repository, names, revision=self.folder.name)
            except Exception as error:  # The hub's errors and its HTTP client's share no base.
                raise _not_given(self.repository, error) from None
        # Offline, a cache that another program filled is all that tells of the dataset's files.
        shards = max((int(x[1]) for file in files if (x := _SHARD.search(file.name))), default=0)
        require(
            shards <= len(files) or _known_names(self.repository, self.folder),
            f"Only {len(files)} of the {shards} shards of {self.repository} are downloaded, and "
            f"the hub was not reached. Go online, or name {self.folder} to read only those.",
        )


def list_dataset(name: str) -> Listing:
    """Of hf:NAME[/CONFIG]. Two parts are OWNER/NAME if there is such a dataset."""
    dataset = name.removeprefix(HUB)
    require(
        _NAME.fullmatch(dataset),
        f"{name} is not hf:NAME[/CONFIG][@SPLIT]. Write a hub dataset in that form, as in "
        "hf:openai/gsm8k/main@test. Name a local copy by its path, without hf:.",
    )
    parts, errors = dataset.split("/"), []
    for length in {1: [1], 2: [2, 1], 3: [2]}[len(parts)]:
        repository, subset = "/".join(parts[:length]), "".join(parts[length:])
        try:
            folder = _snapshot(repository, [CARD, *(f"*{record}" for record in SAVED_RECORDS)])
            break
        except Exception as error:
            errors.append(error)
    else:
        raise _not_given(name, errors[0])
    known = _known_names(repository, folder)
    files = [folder / x for x in known] or [x for x in folder.rglob("*") if not x.is_dir()]
    require(
        folder / f"{parts[length - 1]}.py" not in files,
        f"{name} is made by a script, which is never run. Name a dataset that holds its own files.",
    )
    return Listing(folder, sorted(files), subset, repository)


def _snapshot(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        repository, repo_type="dataset", revision=revision, allow_patterns=patterns
    )
    return Path(folder)


def _known_names(repository: str, snapshot: Path) -> list[str]:
    """All that the hub has, as it said when it was last reached."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        tree = get_cached_repo_tree(repository, repo_type="dataset", revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        return []
    return [file.path for file in tree]


def _not_given(name: str, error: Exception) -> UserError:
    cause = " ".join(str(error).split())[:300]
    return UserError(
        f"The Hugging Face hub did not give the dataset {name} ({cause}). Check its name and the "
        "network. A private or gated dataset needs `hf auth login`."
    )
