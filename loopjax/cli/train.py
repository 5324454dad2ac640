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
    own = ("--config", args.config) if ".py" in (args.config or "") else ()
    if _trains_on_puzzles(run):
        suggest(f"The run is in {run}.", "solve", run, "FILE", *own)
    elif model.tokenizer is None:
        suggest(f"The run is in {run}.", "diagnose", run, *own, "--workdir", "diagnosis")
    else:
        from loopjax.pretrained.loading import needs_config

        own = own if needs_config(model) else ()
        is_chat = model.tokenizer.config.templates and _trains_on_prompts(run)
        prompt = ("--chat", "--prompt", "Hello") if is_chat else ("--prompt", "The")
        suggest(f"The run is in {run}.", "generate", run, *own, *prompt)


def _trains_on_puzzles(workdir: str) -> bool:
    from loopjax.runs.folder import RunFolder
    from loopjax.tasks.puzzles import PUZZLES

    return RunFolder(workdir).record()["config"]["task"]["kind"] in PUZZLES


def _trains_on_prompts(workdir: str) -> bool:
    """Such a run puts each prompt in the model's chat template, if there is one."""
    from loopjax.runs.folder import RunFolder
    from loopjax.tasks.kinds import EXAMPLE_TASKS

    config = RunFolder(workdir).record()["config"]
    return config["task"]["kind"] in EXAMPLE_TASKS or bool(config["data"].get("answers"))
