"""Answer the puzzles in a file with a trained model, and print one answer on each line."""

import argparse
import itertools
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import loopjax
from loopjax.cli import accept_dtypes, accept_mesh, accept_model, picked
from loopjax.cli.eval import model_and_task_of
from loopjax.terminal import printable

GAP = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    accept_model(parser)
    add("puzzles", metavar="FILE", help="a file of puzzles, with or without their answers")
    add("--kind", metavar="NAME", help="sudoku, pairs, maze or arc_agi (default: as trained)")
    add(
        "--loops",
        type=int,
        metavar="N",
        help="the most loops, also called segments, that a puzzle may take (default: as trained)",
    )
    add(
        "--samples",
        type=int,
        metavar="K",
        help="run K copies of each puzzle with different --noise, and choose one answer",
    )
    add(
        "--noise",
        type=float,
        metavar="S",
        help="the standard deviation of the noise that is added to the hidden state before each "
        "loop; try 0.5",
    )
    add(
        "--choose",
        metavar="RULE",
        help="how to choose among the copies: halting takes the one that the halting head is "
        "surest of (the default), and vote takes the commonest answer",
    )
    add("--seed", type=int, metavar="N", help="the seed for the noise (default: 0)")
    add(
        "--draw",
        type=int,
        default=1,
        metavar="N",
        help="show how the first N puzzles look after each loop; they are printed to stderr "
        "(default: 1)",
    )
    add("--limit", type=int, metavar="N", help="answer the first N puzzles")
    add("--batch-size", type=int, metavar="N", help="puzzles in a batch")
    add("--submission", metavar="FILE", help="for ARC-AGI, write a Kaggle submission to this file")
    add("--json", action="store_true", help="print only the results, as JSON")
    accept_mesh(parser, "a copy of the model on every device")
    accept_dtypes(parser)
    parser.set_defaults(cache_sharing=None)


def run(args: argparse.Namespace) -> None:
    options = picked(args, "puzzles", "kind", "loops", "draw", "limit", "batch_size", "submission")
    options |= picked(args, "samples", "noise", "choose", "seed")
    results = loopjax.solve(**model_and_task_of(args), **options)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    for result in results[: args.draw]:
        lines = result["place"], *_side_by_side(result["drawings"])
        print(printable("\n".join(lines)), file=sys.stderr)
    for result in results:
        answer = result["answer"]
        if "second_answer" in result:
            answer = {"attempt_1": answer, "attempt_2": result["second_answer"]}
        is_line = isinstance(answer, str) and answer.isprintable()
        print(answer if is_line else json.dumps(answer))
    print(_summary(results), file=sys.stderr)


def _side_by_side(drawings: Sequence[str]) -> Iterator[str]:
    titles = "Puzzle", *(f"Segment {number}" for number in range(1, len(drawings)))
    panels = [[title, *text.split("\n")] for title, text in zip(titles, drawings, strict=True)]
    width = GAP + max(len(line) for panel in panels for line in panel)
    across = max(1, (shutil.get_terminal_size().columns + GAP) // width)
    for start in range(0, len(panels), across):
        for parts in itertools.zip_longest(*panels[start : start + across], fillvalue=""):
            yield "".join(part.ljust(width) for part in parts).rstrip()
        yield ""


def _summary(results: Sequence[dict[str, Any]]) -> str:
    count, segments = len(results), sum(result["segments"] for result in results)
    known = [result["correct"] for result in results if result["correct"] is not None]
    in_all = ", over all its copies" if "votes" in results[0] else ""
    return (
        f"{sum(result['halted'] for result in results):,} of {count:,} halted, and a puzzle took "
        f"{segments / count:.1f} segments on average{in_all}."
        + (f" Correct: {sum(known):,} of {len(known):,}." if known else "")
    )
