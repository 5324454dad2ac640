"""Score a model on benchmarks, text or puzzles, at one depth or several."""

import argparse
import json
from typing import Any

import loopjax
from loopjax.cli import (
    WRITING,
    accept_cache_sharing,
    accept_dtypes,
    accept_hosts,
    accept_mesh,
    accept_model,
    accept_readout,
    accept_schedule,
    accept_writing,
    integers,
    picked,
)
from loopjax.terminal import printable

PUZZLE_NAMES = ("sudoku", "pairs", "maze", "arc_agi")
TASK_NAMES = (
    "arc_easy, arc_challenge, hellaswag, piqa, winogrande, openbookqa, copa, socialiqa, sciq, "
    "race, lambada, gsm8k, math, olmes or text, which are scored by likelihood; answers or "
    "gsm8k_answers, for which the model generates answers; or one of the puzzles "
    f"{', '.join(PUZZLE_NAMES)}"
)
NAMED: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "NAME=PATH"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_scoring_arguments(parser)
    add(
        "--loops",
        type=integers,
        metavar="1,2,4",
        help="the numbers of loops to score at (default: as trained)",
    )
    accept_schedule(parser)
    add(
        "--examples",
        default=[],
        help="take the task's few-shot examples from the first rows of this file",
        **NAMED,
    )
    add(
        "--seed",
        type=int,
        metavar="N",
        help="the seed for few-shot examples and for sampling (default: 0)",
    )
    add(
        "--samples",
        type=int,
        metavar="K",
        help="sample K answers to each item, for pass@k and majority votes",
    )
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="the sampling temperature (default: the model's, or 1)",
    )
    add("--top-k", type=int, metavar="K", help="draw samples from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample from the likeliest tokens whose probabilities add up to P",
    )
    add(
        "--noise",
        type=float,
        metavar="S",
        help="for puzzles, the standard deviation of the noise that is added to each sample's "
        "hidden state",
    )
    add(
        "--contrast",
        type=float,
        metavar="W",
        help="when generating, add W times (the last loop's logits minus the first loop's) to the "
        "logits",
    )
    accept_readout(parser)
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="sequences in a batch (default: what memory allows)",
    )
    add("--max-new-tokens", type=int, metavar="N", help="the most tokens in a generated answer")
    accept_writing(parser)
    add("--outputs", metavar="FILE.jsonl", help="where to save generated answers")
    add("--json", action="store_true", help="print only the results, as JSON")
    accept_hosts(parser)
    parser.epilog = (
        "To measure what quantization costs, name two types: --param-dtype float32,int8."
    )


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add(
        "--task",
        required=True,
        help=f"a task and the path of its data. NAME is {TASK_NAMES}",
        **NAMED,
    )
    add(
        "--format",
        help="word the prompts as lm-evaluation-harness does (harness, the default) or as OLMES "
        "does (olmes)",
    )
    add("--shots", type=int, metavar="N", help="few-shot examples in each prompt (default: 0)")
    add("--limit", type=int, metavar="N", help="score the first N items, or windows of text")
    add("--max-length", type=int, metavar="N", help="tokens of context (default: up to 4096)")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    accept_model(parser)
    accept_mesh(parser, "a copy of the model on every device")
    accept_dtypes(parser)
    accept_cache_sharing(parser)


def model_of(args: argparse.Namespace, for_task: bool = False) -> dict[str, Any]:
    """Arguments that name the model. Where they can, they leave loading until after the checks."""
    from loopjax.parallel.placement import mesh_with_shape
    from loopjax.pretrained.loading import require_config_read

    given = picked(args, "config", "dtype", "param_dtype")
    given["mesh"] = mesh_with_shape(args.mesh)
    chosen = picked(args, "step", "averaged", "cache_sharing")
    if chosen == {"step": None, "averaged": False, "cache_sharing": None}:
        return {"model": args.model, **given}
    model = loopjax.load(args.model, **chosen, **given)
    if not for_task:
        require_config_read(model, args.config)
    return {"model": model}


def model_and_task_of(args: argparse.Namespace) -> dict[str, Any]:
    """A loaded model does not know its run's task, so that goes with it as a config."""
    from loopjax.runs.saved import saved_task_config

    if "config" not in (model := model_of(args, for_task=True)):
        own = args.config and loopjax.load_config(args.config)
        model["config"] = saved_task_config(args.model, own)
    return model


def _model_and_fields_of(args: argparse.Namespace) -> dict[str, Any]:
    """Nor does it know the fields that its run read."""
    from loopjax.config.origins import as_recipe
    from loopjax.evaluation.evaluate import run_field

    if "config" not in (model := model_of(args)):
        field = run_field(args.model, None, args.task)
        model["config"] = as_recipe({"data": {"field": field}}) if field else None
    return model


def run(args: argparse.Namespace) -> None:
    from loopjax.parallel.hosts import is_first

    has_puzzles = any(task.partition("=")[0] in PUZZLE_NAMES for task in args.task)
    types = (args.param_dtype or "").split(",")
    if types[1:]:
        args.param_dtype = None  # Each is made from the weights as they were saved.
    model = model_and_task_of(args) if has_puzzles else _model_and_fields_of(args)
    model |= {"param_dtype": types} if types[1:] else {}
    depth = picked(args, "loops", "schedule", "readout", "threshold", "delay", "policy")
    prompts = picked(args, "format", "shots", "examples", "seed", "limit", "max_length")
    answers = picked(args, "batch_size", "max_new_tokens", "outputs", *WRITING)
    answers |= picked(args, "samples", "temperature", "top_k", "top_p", "noise", "contrast")
    rows = loopjax.evaluate(**model, tasks=args.task, **depth, **prompts, **answers)
    if is_first():
        print(json.dumps(rows, indent=1, allow_nan=False) if args.json else printable(_table(rows)))


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, list):
            return ",".join(f"{size:.4g}" for size in value)
        if isinstance(value, float):
            return f"{value:.4f}"
        return "-" if value is None else str(value)

    every = dict.fromkeys(name for row in rows for name in row)
    names = [n for n in every if not n.startswith("cut_") or any(row[n] for row in rows)]
    lines = [names, *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = ["<" if isinstance(rows[0].get(name), str) else ">" for name in names]
    layout = "  ".join(f"{{:{align}{width}}}" for align, width in zip(aligns, widths, strict=True))
    return "\n".join(layout.format(*line) for line in lines)
