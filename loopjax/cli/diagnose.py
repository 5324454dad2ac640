"""Report how a model's predictions change with each loop, and find how few loops it needs."""

import argparse

import loopjax
from loopjax.cli import picked, suggest
from loopjax.cli.eval import add_model_arguments, model_and_task_of, model_of
from loopjax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    given = parser.add_mutually_exclusive_group().add_argument
    given(
        "--text",
        metavar="FILE",
        help="the text to run the model on; leave it out for a model that was trained on a "
        "synthetic task",
    )
    given(
        "--tokens",
        metavar="FILE",
        help="token ids in place of --text, as a JSON list or list of lists",
    )
    add(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the folder for the report, its results, and the recommended exit settings "
        "(policy.json)",
    )
    add(
        "--tolerance",
        type=float,
        default=0.01,
        metavar="SHARE",
        help="how much worse the loss or a task's accuracy may get with fewer loops, as a "
        "fraction (default: 0.01, which is 1%%)",
    )
    add("--loops", type=int, metavar="N", help="the full number of loops (default: as trained)")
    add("--limit", type=int, metavar="N", help="read only the first N examples, or windows of text")
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="the tokens in each window of text (default: up to 1024)",
    )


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
