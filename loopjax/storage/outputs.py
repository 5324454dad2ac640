"""The one rule of every output folder: only what loopjax wrote there is ever replaced."""

from collections.abc import Iterable
from pathlib import Path

from loopjax.errors import require
from loopjax.storage.paths import require_not_a_file

# How the files that have no version of their own are known, within their first bytes.
PNG_SOFTWARE = "loopjax"
_SIGNS = {
    "results.csv": b"condition,seed,metric,value",
    "report.html": b'<article class="loopjax">',
}
_OPENING_BYTES = 2**14


def require_nothing_lost(
    folder: Path, names: Iterable[str] | None, kind: str, is_ours: bool, scratch: str = ""
) -> None:
    """Refuses `folder` if writing `names` there could replace anything that is not ours.

    With no names the output is the whole folder, which may hold only the writer's `scratch`.
    It `is_ours` if it holds our record of this `kind`. Even then, a user may have put a file there.
    """
    require_not_a_file(folder)
    if names is None:
        found = (path.name for path in folder.glob("*") if path.name != scratch)
        held = sorted(found, key=lambda name: (name.startswith("."), name))  # What users see first.
    else:
        held = [name for name in names if _holds_something(folder / name)]
    for name in held:
        require(
            is_ours,
            f"{folder} is not {kind}: it already holds {name}, which would be lost or mixed with "
            "the output. Name a new or empty folder.",
        )
        if names and name in _SIGNS:
            _require_written_by_us(folder / name, _SIGNS[name] in _opening(folder / name))


def require_own_figure(path: Path) -> None:
    """An earlier release did not sign its figures, but its report names them."""
    if path.exists() and f"Software\0{PNG_SOFTWARE}".encode() not in _opening(path):
        report = path.parent.parent / "report.html"
        named = report.is_file() and f'<img alt="{path.stem}"'.encode() in report.read_bytes()
        _require_written_by_us(path, named and b"Software\0Matplotlib" in _opening(path))


def _require_written_by_us(path: Path, is_ours: bool) -> None:
    require(
        is_ours,
        f"A file is in the way of the output. Since loopjax did not write {path}, it will "
        "not replace it, as the content would be lost. Move it away.",
    )


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.png" if path.name == "figures" else "*"))
    return path.exists() or path.is_symlink()


def _opening(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)
