"""Turn a pretrained model into a looped one."""

import argparse
import json
import re

import loopjax
from loopjax.cli import integers, picked, suggest
from loopjax.errors import UserError, require

OPTIONS = ("loop_layers", "prelude", "coda", "loops", "fold", "fold_by", "rank", "config", "seed")
MECHANISMS = {
    "injection": "feed the loop's input into every iteration, by the method add, adapter or decay",
    "gate": "add an exit gate, which can learn when a token should stop looping: linear or mlp",
    "modulation": (
        "tell the looped blocks which loop they are in: `iteration` gives them the loop's number, "
        "and `time_and_step` gives them the progress from 0 to 1 and the size of this loop's step"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="the folder of a training run, a Hugging Face model folder, or a name on the Hugging "
        "Face hub",
    )
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--loop-layers",
        type=integers,
        metavar="FIRST,LAST",
        help="the first and the last layer to loop, counted from 0",
    )
    add(
        "--prelude",
        type=int,
        metavar="N",
        help="of the layers before the loop, keep only the first N",
    )
    add("--coda", type=int, metavar="N", help="of the layers after the loop, keep only the last N")
    add(
        "--loops",
        type=int,
        metavar="N",
        help="the number of loops (default: the N of --fold, or else 4)",
    )
    add(
        "--fold",
        type=int,
        metavar="N",
        help="replace the looped layers with 1/N as many shared layers, which run N times",
    )
    add(
        "--fold-by",
        metavar="NAME",
        help="how --fold makes the shared layers: by averaging (mean, the default), from evenly "
        "spaced layers (stride) or from the first layers (lowest)",
    )
    add(
        "--rank",
        type=int,
        metavar="R",
        help="with --fold, give each loop LoRA adapters of this rank (default: no adapters)",
    )
    for name, text in MECHANISMS.items():
        add(f"--{name}", metavar="NAME", help=text)
    add("--config", metavar="FILE.py", help="a config file with your own model.cell or model.block")
    add("--seed", type=int, metavar="N", help="the seed for new random weights (default: 0)")
    add("--json", action="store_true", help="print the parameter and FLOP counts as JSON")
    parser.set_defaults(overrides={})
    parser.epilog = "Add any other option of the model with --config.model.KEY=VALUE."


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
    suggest(f"The model is in {args.out}. It needs some training to recover its quality.", *command)
