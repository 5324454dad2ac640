"""Print a config, with its model's parameters and FLOPs."""

import argparse
import json

import loopjax
from loopjax.cli import accept_overrides
from loopjax.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a config such as lm:tiny (see `loopjax list`), or path/to/file.py[:SIZE]",
    )
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--all", action="store_true", help="also print the keys that are at their defaults")
    shown(
        "--json",
        action="store_true",
        help="print every key, the parameter count and the FLOPs as JSON",
    )
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    found = loopjax.describe(args.config, args.overrides)
    if args.json:
        print(json.dumps(found, indent=1))
        return
    for key in found["config"] if args.all else found["changed"]:
        print(printable(f"{key} = {found['config'][key]!r}"))
    flops = found["flops_per_token"]
    work = f", and {flops:,.0f} FLOPs for each token in a forward pass" if flops else ""
    print(f"\n{found['parameters']:,} parameters{work}.")
