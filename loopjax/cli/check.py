"""Look for a token that sees the future, a wrong cache, mixed rows and unused parameters."""

import argparse
import json
import sys

import loopjax
from loopjax.cli import accept_overrides
from loopjax.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="CONFIG|MODEL", help="NAME[:SIZE], FILE.py[:SIZE], a folder or a hub name")
    add("--config", metavar="FILE.py", help="for a folder with your own code, its config")
    add("--frozen", action="append", default=[], metavar="PATTERN", help="needs no gradient")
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
