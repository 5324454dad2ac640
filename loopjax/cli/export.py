"""Save a model as safetensors, using its architecture's published checkpoint format if any."""

import argparse

import loopjax
from loopjax.cli import accept_model, picked, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    accept_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--unroll",
        action="store_true",
        help="repeat the layers once for each loop, which makes a plain model that transformers "
        "can load",
    )
    parser.add_argument(
        "--loops", type=int, metavar="N", help="the number of loops to unroll (default: as trained)"
    )
    parser.add_argument(
        "--to",
        choices=("transformers", "peft"),
        help="`transformers` keeps the loop and adds the code that transformers needs to run it; "
        "`peft` writes only the LoRA adapters",
    )
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="with --to peft, the base model of the adapters (default: the run's init.source)",
    )
    parser.add_argument(
        "--param-dtype",
        default="float32",
        metavar="NAME",
        help="store the weights in float32 (the default) or bfloat16",
    )


def run(args: argparse.Namespace) -> None:
    layout = picked(args, "unroll", "loops", "to", "base", "param_dtype")
    loopjax.export(args.model, args.out, **picked(args, "config", "step", "averaged"), **layout)
    if args.to == "peft":  # loopjax reads no adapter by itself.
        return
    own = ("--config", args.config) if args.config else ()
    suggest(f"The model is in {args.out}.", "check", args.out, *own)
