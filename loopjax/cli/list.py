"""List the configs and the studies that come with loopjax."""

import argparse
import json

import loopjax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")


def run(args: argparse.Namespace) -> None:
    shipped = loopjax.shipped()
    if args.json:
        print(json.dumps(shipped, indent=1))
        return
    for kind, command in (("configs", "train"), ("studies", "study")):
        print(f"{kind.capitalize()}, for loopjax {command} NAME:SIZE\n")
        for each in shipped[kind]:
            sizes = (size + " (default)" * (size == each["default"]) for size in each["sizes"])
            print(f"  {each['name']:12}{each['summary']}\n{'':14}Sizes: {', '.join(sizes)}")
            if each["relatives"]:
                print(f"{'':14}After a size: {', '.join('_' + name for name in each['relatives'])}")
        print()
