"""Compare the quality and speed of readouts, the scores that let a token stop looping early."""

import argparse

import loopjax
from loopjax.cli import picked, suggest
from loopjax.cli.eval import add_scoring_arguments, model_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_scoring_arguments(parser)
    add(
        "--workdir", required=True, metavar="DIR", help="the folder for results.csv and report.html"
    )
    add(
        "--readouts",
        metavar="A,B,...",
        help="the readouts to compare, such as gate,entropy (default: all that the model has)",
    )
    add(
        "--loops",
        type=int,
        metavar="N",
        help="the most loops that a token may run (default: as trained)",
    )
    target = parser.add_mutually_exclusive_group().add_argument
    target(
        "--depth",
        type=float,
        metavar="D",
        help="choose each readout's threshold for this mean number of loops (default: 3/4 of "
        "--loops)",
    )
    target(
        "--accuracy",
        type=float,
        metavar="A",
        help="choose each readout's threshold for this accuracy, such as 0.7",
    )


def run(args: argparse.Namespace) -> None:
    readouts = None if args.readouts is None else args.readouts.split(",")
    scoring = picked(args, "task", "format", "shots", "limit", "max_length")
    options = picked(args, "workdir", "accuracy", "depth", "loops")
    loopjax.compare_readouts(**model_of(args), readouts=readouts, **scoring, **options)
    suggest(
        "Open the report in a browser. To use a readout, pass --readout and --threshold to eval "
        "or generate."
    )
