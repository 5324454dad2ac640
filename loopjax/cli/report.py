"""Draw the training curves of one run or several, in one page."""

import argparse

import loopjax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument(
        "--workdir", default="report", metavar="DIR", help="where to write (default: report)"
    )


def run(args: argparse.Namespace) -> None:
    loopjax.report_runs(args.runs, args.workdir)
