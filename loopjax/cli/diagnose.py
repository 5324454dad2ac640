"""Report what a model computes, retains and can reuse, and find how shallow it can safely run."""

import argparse

import loopjax
from loopjax.cli import picked, suggest
from loopjax.cli.eval import add_model_arguments, model_and_task_of, model_of
from loopjax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    given = parser.add_mutually_exclusive_group().add_argument
    given("--text", metavar="FILE", help="leave it out for a run on a synthetic task")
    given("--tokens", metavar="FILE", help="token ids as JSON: a list, or a list of lists")
    add("--workdir", required=True, metavar="DIR", help="for the report, results and policy")
    add(
        "--tolerance",
        type=float,
        default=0.01,
        metavar="SHARE",
        help="the rise in loss, or on a task the fall in accuracy, that is safe (default: 0.01)",
    )
    add("--loops", type=int, metavar="N", help="the full depth (default: as trained)")
    add("--limit", type=int, metavar="N", help="read the first N windows of text, or examples")
    add("--max-length", type=int, metavar="N", help="tokens in a window (default: up to 1024)")


def run(args: argparse.Namespace) -> None:
    from loopjax.data.files import read_json_value
    from loopjax.storage.paths import as_path

    text = args.text
    if args.tokens is not None:
        text = read_json_value(as_path(args.tokens))
        require(
            isinstance(text, list) and not any(isinstance(item, str) for item in text),
            f"{args.tokens} should hold a list of token ids, or a list of such lists.",
        )
    model = model_and_task_of(args) if text is None else model_of(args)
    options = picked(args, "workdir", "tolerance", "loops", "max_length", "limit")
    loopjax.diagnose(**model, text=text, **options)
    command = ["generate", args.model, *(["--config", args.config] if args.config else [])]
    command += ["--policy", f"{args.workdir}/policy.json", "--prompt", "The"]
    suggest("Open the report in a browser.", *([] if args.text is None else command))
