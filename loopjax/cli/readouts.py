"""Compare a language model's halting readouts on one task, and time them."""

import argparse

import loopjax
from loopjax.cli import picked, suggest
from loopjax.cli.eval import add_scoring_arguments, model_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_scoring_arguments(parser)
    add("--workdir", required=True, metavar="DIR", help="for results.csv and report.html")
    add("--readouts", metavar="A,B,...", help="default: all that the model supplies")
    add("--loops", type=int, metavar="N", help="the greatest depth (default: as trained)")
    target = parser.add_mutually_exclusive_group().add_argument
    target(
        "--depth",
        type=float,
        metavar="D",
        help="calibrate for this mean depth (default: 3/4 of the loops)",
    )
    target("--accuracy", type=float, metavar="A", help="calibrate for this accuracy, a fraction")


def run(args: argparse.Namespace) -> None:
    readouts = None if args.readouts is None else args.readouts.split(",")
    scoring = picked(args, "task", "format", "shots", "limit", "max_length")
    options = picked(args, "workdir", "accuracy", "depth", "loops")
    loopjax.compare_readouts(**model_of(args), readouts=readouts, **scoring, **options)
    suggest("Open the report in a browser. Give eval or generate its --readout and --threshold.")
