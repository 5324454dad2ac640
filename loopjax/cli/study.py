"""Compare several training settings, each over several seeds, and write a report."""

import argparse

import loopjax
from loopjax.cli import accept_hosts, accept_overrides, picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study",
        metavar="STUDY",
        help="a study such as mealy:small (see `loopjax list`), or path/to/file.py[:SIZE]",
    )
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="the folder for the study's runs and report"
    )
    parser.add_argument(
        "--report-only", action="store_true", help="report the runs in DIR, and train nothing"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="train N runs side by side, on separate cores or devices",
    )
    accept_hosts(parser)
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    loopjax.study(args.study, args.workdir, args.overrides, **picked(args, "report_only", "jobs"))
    suggest("Open the report in a browser. For more seeds, add --config.seeds=N.")
