"""The `loopjax` command. Each module here is one subcommand, a thin call of a public function."""

import argparse
import contextlib
import importlib
import json
import os
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import loopjax
from loopjax import interrupts
from loopjax.errors import UserError, require
from loopjax.parallel.cluster import PEER_TIMEOUT
from loopjax.terminal import printable

OVERRIDE = "--config."


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, as that is slow beside `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: object, **more: object) -> None:
        from importlib.metadata import version

        print("loopjax", version("loopjax"))
        parser.exit()


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """That of the whole command line, and each subcommand's."""
    parser = argparse.ArgumentParser(
        "loopjax",
        description="Train, run and study looped transformers, which apply the same layers "
        "several times. A model's depth is the number of loops that it runs. Start "
        "with `loopjax list`, and use `loopjax COMMAND --help` for a command's "
        "options.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"loopjax.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> None:
    parser, _ = make_parsers()
    owns_process = argv is None and "IPython" not in sys.modules  # which has `%run -m loopjax`
    try:
        with interrupts.watching() if owns_process else contextlib.nullcontext():
            _run(parser, sys.argv[1:] if argv is None else argv)
    except (UserError, OSError) as error:
        print(f"loopjax: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        # Hosts have to take their leave of each other.
        if owns_process and not ("jax" in sys.modules and _is_one_of_several()):
            interrupts.leave()
        sys.exit(interrupts.STATUS)


def _run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    rest, overrides = _split_overrides(argv)
    args = parser.parse_args(rest)
    if overrides and "overrides" not in args:
        parser.error(f"this command takes no {OVERRIDE}KEY options")
    args.overrides = overrides
    if "coordinator" in args:
        _join_hosts(args)
    args.run(args)


def _is_one_of_several() -> bool:
    distributed = getattr(sys.modules["jax"], "distributed", None)  # It may be half imported.
    return distributed is not None and distributed.is_initialized()


def picked(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Options that a public function takes by the same names."""
    return {name: getattr(args, name) for name in names}


def suggest(done: str, *words: str) -> None:
    """The last lines of a long command: where its output is, and any command to run next."""
    if not ("jax" in sys.modules and _is_one_of_several() and sys.modules["jax"].process_index()):
        then = f" Next, try:\n  loopjax {shlex.join(words)}" if words else ""
        print(printable(done + then), file=sys.stderr)


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(overrides={})
    parser.epilog = f"Set any key of the config with {OVERRIDE}KEY=VALUE."


def accept_hosts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "several hosts", "A TPU pod or a SLURM job needs none of these options."
    ).add_argument
    add(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of process 0, and a free port on that host",
    )
    add(
        "--num-processes",
        type=int,
        metavar="N",
        help="the number of processes in all; 1 runs alone, even on a cluster",
    )
    add("--process-id", type=int, metavar="I", help="this process's number, from 0")
    add(
        "--peer-timeout",
        type=int,
        metavar="SECONDS",
        help=f"how long a process may be silent before it counts as dead (default: {PEER_TIMEOUT})",
    )


def _join_hosts(args: argparse.Namespace) -> None:
    import jax

    alone = not jax.distributed.is_initialized()
    place = (args.coordinator, args.num_processes, args.process_id)
    timeout = PEER_TIMEOUT if args.peer_timeout is None else args.peer_timeout
    loopjax.join_hosts(*place, peer_timeout=timeout)
    require(
        args.peer_timeout is None or jax.distributed.is_initialized(),
        "--peer-timeout has no effect on a process that runs alone. Leave it out.",
    )
    if alone and jax.distributed.is_initialized():
        # Gloo and NCCL print to standard output, which is for results alone.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)


def accept_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="the folder of a training run, a Hugging Face model folder, or a name on the Hugging "
        "Face hub",
    )
    add(
        "--config",
        metavar="FILE.py",
        help="the config file that trained the model, if the model uses your own code",
    )
    add(
        "--step",
        type=kept_step,
        metavar="N",
        help="load the checkpoint of this step, or `best` for the one that train.keep_best chose "
        "(default: the newest)",
    )
    add(
        "--averaged",
        action="store_true",
        help="load the moving average of the weights, which a run keeps if "
        "optimizer.average_decay is set",
    )


def accept_cache_sharing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-sharing",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="none|first|last|N",
        help="shrink the KV cache by sharing it between loops. With `first` or `last`, every "
        "loop reads that loop's keys and values. With a number N, only N caches are "
        "kept, and the loops use them in turn",
    )


def kept_step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is neither a step nor 'best'")
    return text if text == "best" else int(text)


def accept_dtypes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--dtype",
        metavar="NAME",
        help="compute in float32 or bfloat16 (default: the model's setting, which is usually "
        "bfloat16 on an accelerator)",
    )
    parser.add_argument(
        "--param-dtype",
        metavar="NAME",
        help="hold the weights in float32 (the default), bfloat16 (half the memory) or int8",
    )


def accept_mesh(parser: argparse._ActionsContainer, default: str) -> None:
    parser.add_argument(
        "--mesh",
        type=integers,
        metavar="DATA,FSDP,TENSOR[,EXPERT]",
        help=f"the number of devices along each axis of parallelism (default: {default})",
    )


def integers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def json_object(text: str) -> dict:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


# The arguments that `accept_writing` adds, which `generate` and `evaluate` take by these names.
WRITING = ("enable_thinking", "think_end_token", "chat_template_args", "generation_config")


def accept_writing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--enable-thinking",
        action=argparse.BooleanOptionalAction,
        help="tell the chat template whether the model should think first",
    )
    add(
        "--think-end-token",
        metavar="TEXT",
        help="the text or token id that ends the model's thinking; the answer is what follows it",
    )
    add(
        "--chat-template-args",
        type=json_object,
        metavar="JSON",
        help="variables for the chat template",
    )
    accept_generation_config(parser)


def accept_generation_config(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--generation-config",
        type=json_object,
        default=True,
        metavar="JSON",
        help="fields that replace those of the model's generation_config.json",
    )
    add(
        "--no-generation-config",
        dest="generation_config",
        action="store_false",
        help="ignore the model's generation_config.json, except for its end-of-text tokens",
    )


def accept_readout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--readout",
        metavar="NAME",
        help="let each token leave the loop early, when this score reaches --threshold: gate, "
        "entropy, top1, margin, kl, logit_change, hidden_l2, hidden_cosine or fixed",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="the value of the --readout score at which a token leaves the loop",
    )
    parser.add_argument(
        "--delay",
        type=int,
        metavar="N",
        help="extra loops that a token runs after it reaches --threshold (default: 0)",
    )
    parser.add_argument(
        "--policy",
        metavar="FILE",
        help="take --loops, --readout, --threshold and --delay from a policy.json that `loopjax "
        "diagnose` wrote",
    )


def accept_schedule(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schedule",
        type=step_sizes,
        metavar="A,B,...",
        help="each loop's step size, for a model that is conditioned on it; the sizes sum to 1, "
        "as in 0.5,0.5 or 3/8,1/8,1/2",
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
