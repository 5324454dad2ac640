"""What an `etils.epath` path in Cloud Storage lacks: clear errors, globs and safe streams."""

import contextlib
import dataclasses
import errno
import fnmatch
import functools
import glob
import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

from etils.epath import backend, gpath, stat_utils
from fsspec.spec import AbstractBufferedFile

from loopjax.storage.leases import require_held

# What a stream holds in memory, and moves in one request.
BLOCK_BYTES = 8 << 20
# gcsfs sets no limit, and a request that hangs must not stop a lease from being renewed for good.
LEASE_REQUEST_SECONDS = 40

_ACCESS = (
    "Check the bucket's name and the network, and that this machine's credentials may list, "
    "read and write it (gcloud auth application-default login, or a service account)"
)


@dataclasses.dataclass
class ObjectStatus(stat_utils.StatResult):
    """epath's fields, which Orbax reads, and those of `os.stat_result` that we do."""

    st_size: int = 0
    # A generation changes exactly when the content does, so it serves for both times.
    generation: int = 0
    st_mtime_ns = st_ctime_ns = property(lambda self: self.generation)


class BucketPath(gpath.PosixGPath):
    """Always goes through gcsfs, where epath would prefer an installed TensorFlow.

    Every failure is an `OSError`. A folder exists while some object's name starts with it.
    Nothing is written or deleted in a folder whose lease this process has lost.
    """

    @property
    def _backend(self) -> backend.Backend:
        return backend.fsspec_backend

    def resolve(self, strict: bool = False) -> Self:
        return self  # epath's would put the working directory in front.

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._call("exists")

    def is_dir(self) -> bool:
        return self._kind() == "directory"  # fsspec's takes refused credentials for a no.

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> ObjectStatus:
        info = self._call("info")
        return ObjectStatus(
            is_directory=info["type"] == "directory",
            length=info["size"],
            mtime=int(info["mtime"].timestamp()) if "mtime" in info else 0,
            st_size=info["size"],
            generation=int(info.get("generation") or 0),
        )

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._entries())

    def glob(self, pattern: str, *, hidden: bool = True) -> Iterator[Self]:
        """Without `hidden`, a wildcard skips names that start with a dot, as the shell's does."""
        return iter(dict.fromkeys(self._matches(pattern.strip("/").split("/"), hidden)))

    def read_bytes(self) -> bytes:
        return self._call("cat_file")

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def read_range(self, start: int, stop: int, generation: int) -> bytes:
        """One request for just these bytes, of the object as it was when `stat` was called."""
        if start >= stop:
            return b""
        with self._request(missing="It was replaced or deleted while in use. Run again") as files:
            # Not `cat_file`, which ignores a generation in the gcsfs that Colab has.
            url = f"{files.url(str(self))}&generation={generation}"
            return files.call("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"})[1]

    def generation(self) -> int:
        """As in Cloud Storage's preconditions, 0 stands for no object."""
        with self._request() as files, contextlib.suppress(FileNotFoundError):
            return int(self._on_object(files, "GET", json_out=True)["generation"])
        return 0

    def read_current(self) -> tuple[int, bytes]:
        """A small object's generation, and its content at that generation."""
        while generation := self.generation():
            with self._request() as files, contextlib.suppress(FileNotFoundError):
                reply = self._on_object(files, "GET", alt="media", generation=generation)
                return generation, reply[1]
        return 0, b""

    def write_if(self, generation: int, data: bytes) -> int | None:
        """Replaces only that generation, and returns the new one. `pipe_file` can only create."""
        with self._writing() as files, contextlib.suppress(FileExistsError):  # gcsfs's name for 412
            bucket, name, _ = files.split_path(str(self))
            url = f"{files.base.removesuffix('storage/v1/')}upload/storage/v1/b/{bucket}/o"
            query = {"uploadType": "media", "name": name, "ifGenerationMatch": generation}
            written = files.call(
                "POST", url, data=data, json_out=True, timeout=LEASE_REQUEST_SECONDS, **query
            )
            return int(written["generation"])
        return None

    def unlink_if(self, generation: int) -> None:
        with self._request() as files, contextlib.suppress(FileExistsError, FileNotFoundError):
            self._on_object(files, "DELETE", ifGenerationMatch=generation)

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" in mode:  # gcsfs would overwrite the object instead.
            self._refuse("appended to")
        if mode == "rb":
            return io.BufferedReader(_PinnedFile(self))
        if "r" not in mode:
            require_held(self)
        return super().open(mode, *args, **kwargs)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """There is nothing to make, and gcsfs might try to create the bucket."""

    def write_bytes(self, data: bytes) -> int:
        require_held(self)
        with self._writing() as files:
            files.pipe_file(str(self), data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)

    def write_blocks(self, blocks: Iterable[bytes]) -> None:
        """Streams an object, which appears whole or, if `blocks` raises, not at all."""
        upload = self._call("open", "wb", BLOCK_BYTES)
        try:
            for block in blocks:
                with self._writing():
                    upload.write(block)
            require_held(self)
            with self._writing():
                upload.close()
        except BaseException:
            upload.closed = True  # Or collecting it would publish what has been sent so far.
            with contextlib.suppress(Exception):  # An upload that is not cancelled expires.
                upload.discard()
            raise

    def unlink(self, missing_ok: bool = False) -> None:
        require_held(self)
        try:
            self._call("rm_file")  # epath's would take brackets in the name for a pattern.
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmtree(self, missing_ok: bool = False) -> None:
        require_held(self)
        with self._request():
            super().rmtree(missing_ok)

    def rename(self, target: Any) -> NoReturn:
        self._refuse("renamed")  # gcsfs would move a folder object by object.

    replace = rename

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._call("info")["type"]
        return None

    def _entries(self) -> dict[str, bool]:
        """Each name in this folder, and whether it is a folder."""
        start, listed = len(str(self).removeprefix("gs://")) + 1, self._call("ls", True)
        # The listing also has the empty object with which some tools mark the folder itself.
        return {name: e["type"] == "directory" for e in listed if (name := e["name"][start:])}

    def _matches(self, parts: Sequence[str], hidden: bool) -> Iterator[Self]:
        """Lists only the folders that can match, where fsspec lists all that lies below."""
        if not parts:
            yield self
            return
        part, *rest = parts
        if not glob.has_magic(part):
            if rest or (self / part).exists():
                yield from (self / part)._matches(rest, hidden)
            return
        try:
            entries = self._entries()
        except FileNotFoundError:
            return
        if part == "**":
            yield from self._matches(rest, hidden)
        for name, is_folder in entries.items():
            skipped = name.startswith(".") and not (hidden or part.startswith("."))
            if skipped or not fnmatch.fnmatchcase(name, part):
                continue
            if is_folder:
                yield from (self / name)._matches(parts if part == "**" else rest, hidden)
            elif not rest:
                yield self / name

    def _refuse(self, action: str) -> NoReturn:
        raise OSError(errno.ENOTSUP, f"An object in a bucket cannot be {action}", str(self))

    def _call(self, method: str, *args: Any) -> Any:
        with self._request() as files:
            return getattr(files, method)(str(self), *args)

    def _on_object(self, files: Any, method: str, **options: Any) -> Any:
        bucket, name, _ = files.split_path(str(self))
        return files.call(
            method, "b/{}/o/{}", bucket, name, timeout=LEASE_REQUEST_SECONDS, **options
        )

    def _writing(self) -> contextlib.AbstractContextManager[Any]:
        return self._request(missing=f"There is no bucket {self.parts[2]}. Create it first")

    @contextlib.contextmanager
    def _request(self, missing: str = "No such object or bucket") -> Iterator[Any]:
        try:
            yield _filesystem()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, missing, str(self)) from None
        except Exception as error:  # Those of gcsfs, aiohttp and google-auth share no base.
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            message = f"Cloud Storage failed ({cause}). {_ACCESS}"
            raise OSError(errno.EIO, message, str(self)) from error


class _PinnedFile(AbstractBufferedFile):
    """Unlike gcsfs's file, it raises only `OSError`, and holds one block of one generation."""

    def __init__(self, path: BucketPath) -> None:
        status = path.stat()
        self._fetch_range = functools.partial(path.read_range, generation=status.generation)
        super().__init__(_filesystem(), str(path), block_size=BLOCK_BYTES, size=status.st_size)


@functools.cache
def _filesystem() -> Any:
    """epath's own, so that Orbax and TFDS see fresh listings too."""
    files = backend.fsspec_backend.fs("gs://")
    # A remembered listing would hide what another host, or TensorStore, has written since.
    files.dircache.use_listings_cache = False
    files.invalidate_cache()
    # gcsfs logs the traceback of an error that it then raises.
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    return files
