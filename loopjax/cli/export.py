"""Write a model as safetensors, in its family's layout where it has one."""

import argparse

import loopjax
from loopjax.cli import accept_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    accept_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    loopjax.export(args.model, args.out, config=args.config, step=args.step, averaged=args.averaged)
