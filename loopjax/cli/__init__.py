"""The `loopjax` command. Each module here is one subcommand, a thin call of a public function."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from fractions import Fraction

from loopjax.errors import UserError

OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("loopjax", description="Looped transformers in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"loopjax.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    try:
        rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        args = parser.parse_args(rest)
        if overrides and "overrides" not in args:
            parser.error(f"this command takes no {OVERRIDE}KEY options")
        args.overrides = overrides
        args.run(args)
    except (UserError, OSError) as error:
        print(f"loopjax: error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(overrides={})
    parser.epilog = f"Set any key of the config with {OVERRIDE}KEY=VALUE."


def accept_readout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--readout",
        metavar="NAME",
        help="let each token exit early, by gate, entropy, top1, margin, kl, logit_change, "
        "hidden_l2, hidden_cosine or fixed",
    )
    parser.add_argument("--threshold", type=float, metavar="T", help="what the readout must reach")


def accept_schedule(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schedule",
        type=step_sizes,
        metavar="A,B,...",
        help="step sizes that sum to 1, such as 0.5,0.5 or 3/8,1/8,1/2",
    )


def step_sizes(text: str) -> list[float]:
    try:
        return [float(Fraction(size) if "/" in size else size) for size in text.split(",")]
    except (ValueError, ArithmeticError):
        message = f"'{text}' is not a list of numbers or fractions, such as 0.5,1/4,1/4"
        raise argparse.ArgumentTypeError(message) from None


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(OVERRIDE):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} needs a value: write {word}=VALUE.")
        overrides[key] = value
    return rest, overrides
