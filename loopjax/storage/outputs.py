"""The one rule of every output folder: only what loopjax wrote there is ever replaced."""

from collections.abc import Iterable
from pathlib import Path

from loopjax.errors import require

# How the files that have no version of their own are known, within their first bytes.
PNG_SOFTWARE = "loopjax"
_SIGNS = {
    "results.csv": b"condition,seed,metric,value",
    "report.html": b'<article class="loopjax">',
}
_OPENING_BYTES = 2**14


def require_nothing_lost(folder: Path, names: Iterable[str], kind: str, is_ours: bool) -> None:
    """Refuses `folder` if writing `names` there could replace anything that is not ours.

    It `is_ours` if it holds our record of this `kind`. Even then, a user may have put a file there.
    """
    for name in names:
        path = folder / name
        if _holds_something(path):
            require(
                is_ours,
                f"{folder} is not {kind}, and its {name} would be lost. Name another folder.",
            )
            if name in _SIGNS:
                _require_written_by_us(path, _SIGNS[name] in _opening(path))


def require_own_figure(path: Path) -> None:
    """An earlier release did not sign its figures, but its report names them."""
    if path.exists() and f"Software\0{PNG_SOFTWARE}".encode() not in _opening(path):
        report = path.parent.parent / "report.html"
        named = report.is_file() and f'<img alt="{path.stem}"'.encode() in report.read_bytes()
        _require_written_by_us(path, named and b"Software\0Matplotlib" in _opening(path))


def _require_written_by_us(path: Path, is_ours: bool) -> None:
    require(is_ours, f"loopjax did not write {path}, and it would be lost. Move it away.")


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.png" if path.name == "figures" else "*"))
    return path.exists() or path.is_symlink()


def _opening(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)
