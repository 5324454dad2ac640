"""Stored tokens, read in place: a prepared folder, or a nanoGPT or llm.c .bin file."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from loopjax.data.files import read_json
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.storage.formats import Format
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import TOKENS_LOCK, as_path, in_bucket, locked

if TYPE_CHECKING:
    from loopjax.storage.buckets import BucketPath

_AGAIN = "Run `loopjax prepare` again."
FORMAT = Format("loopjax-tokens", 1, "a token store", _AGAIN)
MANIFEST_FILE = "store.json"
TOKENS_FILE = "tokens.bin"
UNFINISHED_FILE = "loopjax.unfinished"
_PARTIAL_FILE = "tokens.partial"
_DTYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
_MANIFEST_KEYS = {"dtype", "tokens", "documents", "sha256", "tokenizer", "origin"}
# llm.c's header starts with a magic number, a version and the count of tokens.
_LLM_C_START = struct.Struct("<3I")
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_LLM_C_OTHER_FILES = {20240326: "weights", 20240328: "a tokenizer", 20240522: "a benchmark"}
_LLM_C_HEADER_BYTES = 1024

Tokens = Int[np.ndarray, " tokens"]


@dataclass(frozen=True)
class BucketTokens:
    """A bucket cannot be mapped. This slices without reading, and `np.asarray` fetches a slice."""

    path: "BucketPath"
    generation: int
    dtype: np.dtype
    offsets: range  # Of each token, in bytes.

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, part: slice) -> "BucketTokens":
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("Tokens in a bucket are read as np.asarray(tokens[start:stop]).")
        return replace(self, offsets=self.offsets[part])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Int[np.ndarray, " tokens"]:
        data = self.path.read_range(self.offsets.start, self.offsets.stop, self.generation)
        return np.array(np.frombuffer(data, self.dtype, len(self)), dtype)


StoredTokens = Tokens | BucketTokens


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Documents end to end, each after the tokenizer's start tokens and before end-of-text."""

    folder: Path
    tokens: StoredTokens
    documents: int
    digest: str
    tokenizer_fingerprint: str
    origin: dict[str, Any]
    # The tokens of each file, or run of files, that it was made of.
    parts: list[int]

    @classmethod
    def open(cls, folder: str | Path) -> "TokenStore":
        folder = as_path(folder)
        require(is_store(folder), f"{folder} is not a folder written by `loopjax prepare`.")
        require(
            not (folder / UNFINISHED_FILE).exists(),
            f"{folder} is unfinished: its preparation was interrupted, or still runs. {_AGAIN}",
        )
        manifest = FORMAT.checked(read_json(folder / MANIFEST_FILE), folder)
        require(
            manifest.keys() >= _MANIFEST_KEYS and manifest["dtype"] in _DTYPES,
            f"{folder / MANIFEST_FILE} is damaged. {_AGAIN}",
        )
        file, dtype = folder / TOKENS_FILE, _DTYPES[manifest["dtype"]]
        require(
            file.is_file() and file.stat().st_size == manifest["tokens"] * dtype.itemsize,
            f"{file} is missing or does not hold its {manifest['tokens']:,} tokens. {_AGAIN}",
        )
        return cls(
            folder=folder,
            tokens=_in_place(file, dtype),
            documents=manifest["documents"],
            digest=manifest["sha256"],
            tokenizer_fingerprint=manifest["tokenizer"],
            origin=manifest["origin"],
            parts=manifest.get("parts", [manifest["tokens"]]),
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder)
        require(
            tokenizer.fingerprint == self.tokenizer_fingerprint,
            f"The tokenizer in {self.folder} is not the one that made its tokens. {_AGAIN}",
        )
        return tokenizer

    def __len__(self) -> int:
        return len(self.tokens)


def is_store(folder: Path) -> bool:
    """Whether `prepare` wrote this folder, finished or not."""
    manifest = folder / MANIFEST_FILE
    if manifest.is_file():
        with manifest.open("rb") as file:
            if f'"{FORMAT.name}"'.encode() in file.read(1024):
                return True
    return (folder / UNFINISHED_FILE).exists()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Holds a folder that is new, empty or a store. Another writer waits."""

    def require_replaceable() -> None:
        require_nothing_lost(folder, None, "a token store", is_store(folder), TOKENS_LOCK)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / TOKENS_LOCK).exists():  # Another writer's files come and go.
            require_replaceable()
        with locked(folder / TOKENS_LOCK):
            require_replaceable()  # Another command may have come while this one waited.
            yield
    except OSError as error:
        raise UserError(f"Cannot write tokens to the folder {folder}: {error.strerror}.") from None


@contextmanager
def marked_unfinished(folder: Path) -> Iterator[None]:
    """Keeps readers off a claimed folder until the work inside has run to its end."""
    mark = folder / UNFINISHED_FILE
    was_marked = mark.exists()
    mark.touch()
    try:
        yield
    except UserError:
        # Bad input shows before anything is replaced, so an earlier store is still good.
        if not was_marked:
            mark.unlink()
        raise
    finally:
        (folder / _PARTIAL_FILE).unlink(missing_ok=True)
    mark.unlink()


def write_store(
    folder: Path,
    parts: Iterable[Iterable[tuple[Tokens, int]]],
    tokenizer: Tokenizer,
    origin: dict[str, Any],
) -> None:
    """Writes each part's blocks of (ids, documents that they end), under `marked_unfinished`."""
    dtype = "uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32"
    digest, sizes, documents = hashlib.sha256(), list[int](), 0

    def content(bar: tqdm) -> Iterator[memoryview]:
        nonlocal documents
        for blocks in parts:
            sizes.append(0)
            for ids, ended in blocks:
                data = ids.astype(_DTYPES[dtype], copy=False).data
                digest.update(data)
                sizes[-1] += len(ids)
                documents += ended
                bar.update(len(ids))
                yield data
        require(sum(sizes), "The tokenizer made no tokens of the text. Choose another.")

    with tqdm(
        desc="Preparing", unit=" tokens", unit_scale=True, delay=2, leave=False, disable=None
    ) as bar:
        _replace_tokens(folder, content(bar))
    tokenizer.save(folder)
    manifest = {
        **FORMAT.marked(),
        "dtype": dtype,
        "tokens": sum(sizes),
        "parts": sizes,
        "documents": documents,
        "sha256": digest.hexdigest(),
        "tokenizer": tokenizer.fingerprint,
        "origin": origin,
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def open_bin(path: Path) -> StoredTokens:
    """The ids of a nanoGPT file, or of an llm.c file, which puts a header before them."""
    try:
        size = path.stat().st_size
        require(size, f"{path} is empty.")
        start = np.asarray(_in_place(path, np.dtype("u1"))[: _LLM_C_START.size]).tobytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    magic, _, count = _LLM_C_START.unpack(start.ljust(_LLM_C_START.size, b"\0"))
    if magic in _LLM_C_DTYPES:
        return _llm_c_tokens(path, size, _DTYPES[_LLM_C_DTYPES[magic]], count)
    if held := _LLM_C_OTHER_FILES.get(magic):
        raise UserError(
            f"{path} is llm.c's file of {held}, and holds no tokens to read. Name llm.c's "
            "token shards instead."
        )
    require(size % 2 == 0, f"{path} has an odd number of bytes: it is cut short, or not uint16.")
    tokens = _in_place(path, _DTYPES["uint16"])
    # Wider ids would pass every other check, as tokens with zeros between them.
    sample = np.asarray(tokens[:4096])
    low, high = sample[0::2], sample[1::2]
    require(
        len(high) < 32 or high.max() > 3 or low.max() <= 3,
        f"{path} seems to hold ids of 32 bits or more, and a .bin file without llm.c's header "
        "must be uint16. Run `loopjax prepare` on the text instead.",
    )
    return tokens


def _llm_c_tokens(path: Path, size: int, dtype: np.dtype, count: int) -> StoredTokens:
    held, spare = divmod(max(size - _LLM_C_HEADER_BYTES, 0), dtype.itemsize)
    # A writer that streams may leave the count at 0.
    require(
        not spare and count in (0, held),
        f"{path} is {'longer' if 0 < count <= held else 'shorter'} than its header says: it holds "
        f"{held:,} tokens of {8 * dtype.itemsize} bits, not {count:,}. Fetch or write it again.",
    )
    require(held, f"{path} is empty.")
    return _in_place(path, dtype, _LLM_C_HEADER_BYTES)


def _in_place(file: Path, dtype: np.dtype, offset: int = 0) -> StoredTokens:
    if not in_bucket(file):
        return np.asarray(np.memmap(file, dtype, "r", offset=offset))
    path = cast("BucketPath", file)
    status = path.stat()
    offsets = range(offset, status.st_size, dtype.itemsize)
    return BucketTokens(path, status.generation, dtype, offsets)


def _replace_tokens(folder: Path, content: Iterable[memoryview]) -> None:
    """The earlier tokens stay unless `content` runs to its end."""
    if in_bucket(folder):
        cast("BucketPath", folder / TOKENS_FILE).write_blocks(map(bytes, content))
        return
    partial = folder / _PARTIAL_FILE
    with partial.open("wb") as file:
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / TOKENS_FILE)  # A reader keeps the file that it has mapped.
