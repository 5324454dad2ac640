"""Continue a run in a new folder, with another learning-rate schedule, data mixture or depth."""

import argparse

import loopjax
from loopjax.cli import accept_hosts, accept_overrides, kept_step, picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trunk", metavar="RUN", help="the folder of the run to continue, which is left unchanged")
    add("--workdir", required=True, metavar="DIR", help="the folder for the new run")
    add(
        "--step",
        type=kept_step,
        metavar="N",
        help="start from the checkpoint of this step, or `best` for the one that train.keep_best "
        "chose (default: the newest)",
    )
    add(
        "--config",
        metavar="FILE.py",
        help="the config file that trained the run, if the run uses your own code",
    )
    accept_hosts(parser)
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    loopjax.branch(args.trunk, args.workdir, args.overrides, **picked(args, "step", "config"))
    suggest(f"The branch is in {args.workdir}.", "report", args.trunk, args.workdir)
