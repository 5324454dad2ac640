"""Times loopjax beside its peers on the same work. docs/results/performance.md gives the method."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from loopjax_experiments.speed.rows import Row, table
from loopjax_experiments.speed.works import NEEDED_FILES, WORKS

KEPT, PAGE = Path("experiments/results/speed.json"), Path("docs/results/performance.md")
DETAILS = Path("docs/developers/performance.md")
# What each page shows of the table, after the work and the peer.
COLUMNS = {
    PAGE: ("Speed-up", "Seconds", "Peak GB", "Seconds to compile"),
    DETAILS: ("Speed-up over the other version", "Share of the best FLOP rate"),
}
PLACE = re.compile(r"(^<!-- speed -->\n)(?:\|.*\n)*", re.MULTILINE)


def table_for(page: Path, rows: list[Row]) -> str:
    lines = [line.split("|")[1:-1] for line in table(rows).splitlines()]
    chosen = [lines[0].index(f" {name} ") for name in ("Work", "Peer", *COLUMNS[page])]
    return "".join(f"|{'|'.join(line[i] for i in chosen)}|\n" for line in lines)


def keep(rows: list[Row]) -> None:
    """They replace the kept rows of the same work and peer, and the manual's tables follow."""
    kept = json.loads(KEPT.read_text()) if KEPT.is_file() else []
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = re.findall(r"^(?:model name|cpu family)\s*: (.*)", cpuinfo, re.MULTILINE)
    machine = {"cpu": ", ".join(names[1::-1]) or platform.processor(), "jax": version("jax")}
    newest = {(row["work"], row["peer"]): row for row in [*kept, *(x | machine for x in rows)]}
    KEPT.write_text(json.dumps(list(newest.values()), indent=1) + "\n")
    for page in COLUMNS:
        remade = table_for(page, list(newest.values()))
        page.write_text(PLACE.sub(rf"\g<1>{remade}", page.read_text("utf-8")), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of rows, not a table")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--keep", action="store_true", help=f"write the rows to {KEPT} and the manual"
    )
    args = parser.parse_args()
    if args.keep and not PAGE.is_file():
        parser.error(f"--keep finds no {PAGE}. Run this in a checkout of loopjax.")

    data = Path(os.environ.get("LOOPJAX_TEST_DATA", "")).expanduser().resolve()
    for work in args.only:
        if work in NEEDED_FILES and not (data / NEEDED_FILES[work]).is_file():
            sys.exit(f"Set LOOPJAX_TEST_DATA to the folder that holds {NEEDED_FILES[work]}.")

    os.environ["JAX_PLATFORMS"] = "cpu"
    rows: list[Row] = []
    failed = []
    for work in args.only:
        print(work, file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="loopjax-speed-") as scratch:
            try:
                rows += WORKS[work](Path(scratch), data)
            except (RuntimeError, AssertionError) as error:  # The other works still count.
                print(error, file=sys.stderr)
                failed.append(work)
    if args.keep:
        keep(rows)
    print(json.dumps(rows, indent=1) if args.json else table(rows))
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
