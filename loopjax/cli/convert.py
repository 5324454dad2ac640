"""Turn a pretrained model into a looped one."""

import argparse
import json
import re

import loopjax
from loopjax.cli import integers, picked, suggest
from loopjax.errors import UserError, require

OPTIONS = ("loop_layers", "prelude", "coda", "loops", "fold", "fold_by", "rank", "config", "seed")
MECHANISMS = {
    "injection": "add, adapter or decay: the loop's input enters every iteration",
    "gate": "linear or mlp: an exit gate",
    "modulation": "iteration or time_and_step: blocks are told where the run stands",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run folder, a Hugging Face folder or a hub name")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--loop-layers", type=integers, metavar="FIRST,LAST", help="from 0, and both included")
    add("--prelude", type=int, metavar="N", help="keep only the first N layers before the loop")
    add("--coda", type=int, metavar="N", help="keep only the last N layers after the loop")
    add("--loops", type=int, metavar="N", help="the depth (default: that of --fold, or else 4)")
    add("--fold", type=int, metavar="N", help="share the loop's layers, as a stack run N times")
    add("--fold-by", metavar="NAME", help="mean (default), stride or lowest")
    add("--rank", type=int, metavar="R", help="of each loop's adapters (default: none)")
    for name, text in MECHANISMS.items():
        add(f"--{name}", metavar="NAME", help=text)
    add("--config", metavar="FILE.py", help="a config that has your own cell or block")
    add("--seed", type=int, metavar="N", help="for the new weights (default: 0)")
    add("--json", action="store_true", help="print the sizes as JSON")
    parser.set_defaults(overrides={})
    parser.epilog = "Add any other mechanism with --config.model.KEY=VALUE."


def _as_flag(key: re.Match[str]) -> str:
    """Messages name the config's keys."""
    if key[1] == "source":
        return "SOURCE"
    return f"--{key[1].replace('_', '-')}" if key[1] in OPTIONS else key[0]


def run(args: argparse.Namespace) -> None:
    given = picked(args, *OPTIONS)
    given |= {name: value for name in MECHANISMS if (value := getattr(args, name)) is not None}
    for key, value in args.overrides.items():
        require(key.startswith("model."), f"convert trains nothing, so {key} has no effect.")
        given[key] = value
    try:
        sizes = loopjax.convert(args.source, args.out, **given)
    except UserError as error:
        raise UserError(re.sub(r"\binit\.(\w+)", _as_flag, str(error))) from None
    if args.json:
        print(json.dumps(sizes, indent=1))
        return
    print(f"{'':18}{'before':>16}{'after':>16}")
    for name, before in sizes["before"].items():
        words = name.replace("_", " ").replace("flops", "FLOPs")
        print(f"{words:18}{before:16,.0f}{sizes['after'][name]:16,.0f}")
    keys = f"--config.init.source={args.out}", "--config.data.train=TEXT"
    command = "train", "finetune", "--workdir", "healed", *keys
    suggest(f"The model is in {args.out}, and needs healing.", *command)
