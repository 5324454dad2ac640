"""Train a model, or resume the run in a folder."""

import argparse

import loopjax
from loopjax.cli import accept_hosts, accept_overrides, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a config such as lm:tiny (see `loopjax list`), or path/to/file.py[:SIZE]; leave it "
        "out to resume the run in DIR",
    )
    parser.add_argument(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the run's folder, for its config, checkpoints and metrics",
    )
    accept_hosts(parser)
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    model, run = loopjax.train(args.config, args.workdir, args.overrides), args.workdir

    from loopjax.runs.folder import RunFolder
    from loopjax.tasks.kinds import EXAMPLE_TASKS
    from loopjax.tasks.puzzles import PUZZLES

    config = RunFolder(run).record()["config"]
    own = ("--config", args.config) if ".py" in (args.config or "") else ()
    if config["task"]["kind"] in PUZZLES:
        suggest(f"The run is in {run}.", "solve", run, "FILE", *own)
    elif model.tokenizer is None:
        suggest(f"The run is in {run}.", "diagnose", run, *own, "--workdir", "diagnosis")
    else:
        from loopjax.pretrained.loading import needs_config

        own = own if needs_config(model) else ()
        # A run on prompts puts each in the model's chat template, if there is one.
        has_prompts = config["task"]["kind"] in EXAMPLE_TASKS or config["data"].get("answers")
        is_chat = model.tokenizer.config.templates and has_prompts
        prompt = ("--chat", "--prompt", "Hello") if is_chat else ("--prompt", "The")
        suggest(f"The run is in {run}.", "generate", run, *own, *prompt)
