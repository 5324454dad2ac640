"""Remakes the manual's reference pages, and its tables and figures from the kept results."""

import argparse
import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from loopjax.errors import UserError, require, unknown
from loopjax.report import figures
from loopjax.report.page import DPI, Page
from loopjax.report.training import report_training
from loopjax.storage.outputs import PNG_SOFTWARE
from loopjax.studies.definition import find_study
from loopjax.studies.runner import publish
from loopjax_experiments.manual import reference
from loopjax_experiments.manual.kept import ROWS, keep, read_kept

RESULTS = Path("experiments/results")
# A comment that names kept results and a part of their report, and then an image or a table.
PLACE = re.compile(
    r"(?P<mark>^<!-- (?P<kept>[\w-]+): (?P<name>[\w-]+) -->\n)"
    r"(?:!\[.*\]\((?P<image>.+)\)\n|(?:\|.*\n)*)",
    re.MULTILINE,
)


class Parts(Page):
    """The named tables and the figures of a kept study's report. It writes nothing."""

    def __init__(self, folder: Path) -> None:
        source, results = read_kept(folder)
        study = find_study(source)
        super().__init__(study.title, results, folder)
        self.tables: dict[str, str] = {}
        self.figures: dict[str, Figure] = {}
        self.digest = hashlib.sha256((folder / ROWS).read_text("utf-8").encode()).hexdigest()
        study.report(results, self)
        report_training(results, self)

    def table(self, header: Sequence[Any], rows: Iterable[Sequence[Any]], name: str = "") -> None:
        def line(cells: Sequence[Any]) -> str:
            return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |\n"

        if name:
            require(name not in self.tables, f"Two tables of one report are named '{name}'.")
            self.tables[name] = line(header) + "|---" * len(header) + "|\n"
            self.tables[name] += "".join(map(line, rows))

    def figure(self, name: str, figure: Figure, caption: str = "") -> None:
        self.figures[name] = figure


def remake(root: Path, write: bool = True) -> list[str]:
    """Returns the tables and figures that did not follow from the kept results."""
    require((root / "docs").is_dir(), f"{root} has no docs folder. Run this in a checkout.")
    parts_of = functools.cache(lambda kept: Parts(root / RESULTS / kept))
    stale = []

    def remade(page: Path, place: re.Match[str]) -> str:
        parts, name, text = parts_of(place["kept"]), place["name"], place[0]
        known = parts.figures if place["image"] else parts.tables
        if name not in known:
            raise unknown(f"{'figure' if place['image'] else 'table'} in {page}:", name, known)
        if place["image"]:
            # Pixels differ between versions of Matplotlib, so a figure names its rows instead.
            path, source = page.parent / place["image"], f"{name} of {parts.digest}"
            is_current = path.is_file() and source.encode() in path.read_bytes()
            if write:
                with figures.styled():
                    metadata = {"Software": PNG_SOFTWARE, "Source": source}
                    parts.figures[name].savefig(path, format="png", dpi=DPI, metadata=metadata)
        else:
            text = place["mark"] + parts.tables[name]
            is_current = text == place[0]
        if not is_current:
            stale.append(f"{page.relative_to(root)}: {name} of {place['kept']}")
        return text

    for page in sorted([*root.glob("README.md"), *root.glob("docs/**/*.md")]):
        old = page.read_text("utf-8")
        if (new := PLACE.sub(functools.partial(remade, page), old)) != old and write:
            page.write_text(new, "utf-8")
    for name, text in reference.pages().items() if (root / "docs/reference").is_dir() else ():
        if not (root / name).is_file() or (root / name).read_text("utf-8") != text:
            stale.append(name)
            if write:
                (root / name).write_text(text, "utf-8")
    return stale


def write_report(kept: str, workdir: Path) -> None:
    """The whole report of kept results, of which the manual shows only parts."""
    known = [folder.name for folder in sorted(RESULTS.glob("*/"))]
    require(known, f"There is no {RESULTS} here. Run this in a checkout.")
    if kept not in known:
        raise unknown("kept results", kept, known)
    require(not any(workdir.glob("*")), f"{workdir} is not empty. Name a new or empty folder.")
    workdir.mkdir(parents=True, exist_ok=True)
    source, results = read_kept(RESULTS / kept)
    publish(find_study(source), results, workdir)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--keep", metavar="STUDY", help="first keep this study's runs, such as mealy:small")
    add("--workdir", type=Path, metavar="DIR", help="its folder; repeat its --config.KEY=VALUE too")
    add("--name", help="of the kept folder (default: STUDY-SIZE)")
    add("--without", metavar="METRIC,...", help="metrics that are too large to keep")
    add("--add", action="store_true", help="add its conditions to those that are kept")
    add("--report", metavar="KEPT", help="write the whole report of a kept folder to --workdir")
    args, rest = parser.parse_known_args(argv)
    overrides = [re.fullmatch(r"--config\.([^=]+)=(.*)", word) for word in rest]
    if not all(overrides):
        parser.error(f"expected --config.KEY=VALUE, but got {' '.join(rest)}")
    if bool(args.keep) + bool(args.report) != bool(args.workdir):
        parser.error("give --workdir with one of --keep and --report")
    if any((args.name, args.without, args.add, rest)) and not args.keep:
        parser.error("--name, --without, --add and --config.KEY need --keep")
    try:
        if args.report:
            write_report(args.report, args.workdir)
            return
        if args.keep:
            name = args.name or args.keep.replace(":", "-")
            require(re.fullmatch(r"[\w-]+", name), "Give a --name of letters, digits and dashes.")
            require(Path("docs").is_dir(), "There is no docs folder here. Run this in a checkout.")
            given = {match[1]: match[2] for match in overrides if match}
            without = args.without.split(",") if args.without else ()
            keep(args.keep, args.workdir, given, RESULTS / name, without, args.add)
        for changed in remake(Path.cwd()):
            print(f"Remade {changed}")
    except UserError as error:
        sys.exit(f"error: {error}")
