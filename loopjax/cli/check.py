"""Test a model for broken causality, a wrong KV cache, leaks across a batch and unused weights."""

import argparse
import json
import sys

import loopjax
from loopjax.cli import accept_overrides
from loopjax.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="CONFIG|MODEL",
        help="a config, as NAME[:SIZE] or FILE.py[:SIZE]; or a model, as a folder or a Hugging "
        "Face hub name",
    )
    add(
        "--config",
        metavar="FILE.py",
        help="the config file that trained the model, if the model uses your own code",
    )
    add(
        "--frozen",
        action="append",
        default=[],
        metavar="PATTERN",
        help="do not expect a gradient for the parameters that match this pattern; may be repeated",
    )
    add("--json", action="store_true", help="print the findings as JSON")
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from loopjax.pretrained.loading import require_config_read

    model = args.model
    if args.config is not None:
        model = loopjax.load(args.model, config=args.config)
        require_config_read(model, args.config)
    checked = loopjax.check(model, args.overrides, frozen=args.frozen)
    findings = {name: finding._asdict() for name, finding in checked.findings.items()}
    document = json.dumps({"passed": bool(checked), "findings": findings}, indent=1)
    print(document if args.json else printable(repr(checked)))
    if not checked:
        sys.exit(1)
