"""Write a model as safetensors, in its family's layout where it has one."""

import argparse

import loopjax
from loopjax.cli import accept_model, picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    accept_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--unroll", action="store_true", help="as a plain model that transformers loads"
    )
    parser.add_argument("--loops", type=int, metavar="N", help="to unroll (default: as trained)")


def run(args: argparse.Namespace) -> None:
    options = picked(args, "config", "step", "averaged", "unroll", "loops")
    loopjax.export(args.model, args.out, **options)
    own = ("--config", args.config) if args.config else ()
    suggest(f"The model is in {args.out}.", "check", args.out, *own)
