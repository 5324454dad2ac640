"""Go on from a run's checkpoint in a new folder, with another schedule, mixture or depth."""

import argparse

import loopjax
from loopjax.cli import accept_hosts, accept_overrides, kept_step, picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trunk", metavar="RUN", help="the run to go on from, which is left as it is")
    add("--workdir", required=True, metavar="DIR", help="the branch's folder")
    add(
        "--step",
        type=kept_step,
        metavar="N",
        help="a step whose checkpoint the run has kept, or best (default: the newest)",
    )
    add("--config", metavar="FILE.py", help="the config that trained it, if it has your own code")
    accept_hosts(parser)
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    loopjax.branch(args.trunk, args.workdir, args.overrides, **picked(args, "step", "config"))
    suggest(f"The branch is in {args.workdir}.", "report", args.trunk, args.workdir)
