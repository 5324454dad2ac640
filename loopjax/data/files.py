"""Reads a user's files as text or JSON: plain or compressed, always UTF-8."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from loopjax.errors import UserError, import_for, require
from loopjax.storage.paths import as_path, in_bucket

BYTE_ORDER_MARK = "\ufeff"
BLOCK_CHARACTERS = 1 << 16
COMPRESSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
LFS_POINTER = "version https://git-lfs.github.com/spec/"
# Python's own limit depends on its version and on the depth of the call.
MOST_JSON_LEVELS = 200

_HEAD_BYTES = 256
# These only explain a failure. No file is read by what its first bytes suggest.
_SIGNATURES = {
    (b"\xff\xfe\0\0", b"\0\0\xfe\xff"): "UTF-32. Save it as UTF-8",
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16. Save it as UTF-8",
    (b"\x1f\x8b",): "compressed with gzip. Give it the suffix .gz",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard. Give it the suffix .zst",
    (b"\xfd7zXZ",): "compressed with xz. Give it the suffix .xz",
    (b"BZh",): "compressed with bzip2. Give it the suffix .bz2",
    (b"PK\3\4",): "a ZIP archive or a workbook. Unpack it, or export it as CSV",
    (b"PAR1",): "Parquet. Give it the suffix .parquet",
    (b"ARROW1", b"\xff\xff\xff\xff"): "Arrow. Give it the suffix .arrow",
}


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Drops a byte-order mark, ends lines with LF, and names the file in any failure to read."""
    path = as_path(path)
    damage: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    if path.suffix.lower() in (".zst", ".zstd"):
        damage += (_zstd(path).ZstdError,)
    head = b""
    try:
        with _open(path) as stream:
            head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            if b"\0" in head:  # UTF-8 allows them, so the decoder would let UTF-16 through.
                guess = "binary or UTF-16. Save it as UTF-8, or leave it out"
                raise UserError(
                    f"{path}, line 1: the text is not UTF-8 (NUL bytes). "
                    f"The file is {_signature(head) or guess}."
                )
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError as error:
        remedy = f"The file is {_signature(head)}" if _signature(head) else "Save it as UTF-8"
        raise UserError(
            f"{path}, line {_first_undecodable_line(path)}: the text is not UTF-8 "
            f"(byte 0x{error.object[error.start]:02x}). {remedy}."
        ) from None
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except damage as error:
        if reason := getattr(error, "strerror", None):  # gzip's and bzip2's OSErrors have none.
            raise UserError(f"Cannot read {path}: {reason}.") from None
        raise UserError(
            f"{path} is cut short, damaged or not a {path.suffix} file ({error}). "
            "Fetch it again, or correct its suffix."
        ) from None


def lfs_pointer(path: str | Path) -> UserError:
    return UserError(
        f"{path} is a Git LFS pointer, not the file that it stands for. "
        "Run `git lfs pull` in its repository, or download the file itself."
    )


def parse_json(
    text: str, path: str | Path, line: int = 1, decode: Callable[[str], Any] = json.loads
) -> Any:
    """`json.loads` within our limits. Broken JSON is left to the caller, as a JSONDecodeError."""
    try:
        value = decode(text)
    except json.JSONDecodeError:
        if text.startswith(LFS_POINTER):
            raise lfs_pointer(path) from None
        raise
    except (RecursionError, ValueError) as error:
        raise beyond_json_limits(error, path, line) from None
    if text.count("[") + text.count("{") > MOST_JSON_LEVELS:
        require_shallow(value, path, line)
    return value


def require_shallow(value: Any, path: str | Path, line: int) -> None:
    level = [value]
    for _ in range(MOST_JSON_LEVELS + 1):
        nests = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nests:
            return
        level = [item for nest in nests for item in nest]
    raise beyond_json_limits(RecursionError(), path, line)


def beyond_json_limits(error: Exception, path: str | Path, line: int) -> UserError:
    if isinstance(error, RecursionError):
        cause = f"is nested more than {MOST_JSON_LEVELS} levels deep, which is the limit"
    else:
        cause = f"holds a number of more than {sys.get_int_max_str_digits():,} digits"
    return UserError(f"{path}, line {line}: the JSON {cause}. Shorten or remove that value.")


def read_json_value(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return parse_json(text, path)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: broken JSON ({error.msg}).") from None


def read_json(path: Path) -> dict[str, Any]:
    content = read_json_value(path)
    require(isinstance(content, dict), f"{path} should hold one JSON object.")
    return content


def _zstd(path: Path) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return import_for(f"Reading {path}", module, "backports.zstd")


def _open(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return path.open("rb")
    # These libraries can themselves open only a local file.
    file = path.open("rb") if in_bucket(path) else path
    if library := {".gz": gzip, ".xz": lzma, ".bz2": bz2}.get(suffix):
        return library.open(file)
    zstd = _zstd(path)
    # Corpora packed with `zstd --long` need a wider window than the default allows.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _signature(head: bytes) -> str | None:
    return next((what for starts, what in _SIGNATURES.items() if head.startswith(starts)), None)


def _first_undecodable_line(path: Path) -> int:
    """The decoder reads ahead, so its error does not tell the line."""
    line = 1
    with io.TextIOWrapper(_open(path), encoding="utf-8-sig", errors="surrogateescape") as file:
        while block := file.read(BLOCK_CHARACTERS):
            if escaped := re.search("[\udc80-\udcff]", block):
                return line + block.count("\n", 0, escaped.start())
            line += block.count("\n")
    return line
