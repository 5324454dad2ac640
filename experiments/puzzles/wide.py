"""At equal segments in all, do noisy copies of a puzzle solve more than one long run does?"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.evaluation.noisy_copies import Copies, measure_copies
from loopjax.limits import require_counts
from loopjax.report.claims import compare
from loopjax.report.results import Row
from loopjax.tasks.puzzles.sudoku import TEST
from loopjax.tasks.puzzles.sudoku_solver import grades_of

# The noise and the copies were chosen on other puzzles, with a model of seed 7.
OPTIONS = {"puzzles": 512, "clues": 30, "segments": 128, "copies": 16, "noise": 0.5}
PERCENT = ".1%"
DEEP, DEEP_AND_NOISY, WIDE = "deep", "deep and noisy", "wide"
# By our name for it, the metric of `eval` over k copies.
CHOICES = {"by_halting": "halting", "by_vote": "majority", "any_copy": "pass"}


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.task.kind == "sudoku", "This study is of Sudoku. Leave task.kind as it is.")
    counts = ("puzzles", "clues", "segments")
    require_counts(1, **{f"measure.{name}": options[name] for name in counts})
    require_counts(2, **{"measure.copies": options.copies})
    Copies.checked(options.copies, options.noise, None)
    require(
        options.segments % options.copies == 0,
        "measure.copies must divide measure.segments, so that all runs cost the same.",
    )


def measure(model: Any, run: loopjax.Run) -> Iterator[Row]:
    averaged = bool(run.config.optimizer.average_decay)
    model = loopjax.load(run.folder, averaged=True) if averaged else model
    options, task = run.options, parse_config(run.config).make_task()
    puzzles = task.generated(options.puzzles, TEST, options.clues, "any")
    puzzles = puzzles.take(~task.repeats(puzzles, task.parts.training))
    require(puzzles.size, "Every puzzle repeats a training one. Raise measure.puzzles.")
    yield {"metric": "puzzles", "value": puzzles.size}
    yield {"metric": "solved_by_rule", "value": (grades_of(puzzles.inputs - 1) == 0).mean()}

    ways = {
        DEEP: Copies(),
        DEEP_AND_NOISY: Copies(1, options.noise, run.seed),
        WIDE: Copies(options.copies, options.noise, run.seed),
    }
    texts = [task.written(row, row) for row in puzzles.inputs]
    for way, copies in ways.items():
        count, loops = copies.samples, options.segments // copies.samples
        at = {"way": way, "copies": count, "loop": loops}
        [(metrics, _)] = measure_copies(model, task, puzzles, copies, [loops])
        for name, rule in CHOICES.items():
            metric = f"{rule}@{count}" if count > 1 else "solved"
            yield {"metric": name, "value": metrics[metric].value, **at}
        if way == DEEP_AND_NOISY:
            continue
        asked = copies._asdict() if copies.noise else {}
        results = loopjax.solve(model, texts, kind="sudoku", loops=loops, **asked)
        for name in ("correct", "segments"):
            yield {"metric": f"halted_{name}", "value": np.mean([x[name] for x in results]), **at}


def report(results: loopjax.Results, page: loopjax.Page) -> None:
    rule = f"{results.where(metric='solved_by_rule').mean() or 0:{PERCENT}}"
    by_way = {way: results.where(way=way) for way in (DEEP, DEEP_AND_NOISY, WIDE)}
    page.text("Every copy takes all its segments, so that each row costs the same.")
    rows = [
        [_title(part), *(part.where(metric=name).summary(PERCENT) for name in CHOICES)]
        for part in by_way.values()
    ]
    header = ["Solved", "By the halting logit", "By vote", "By any copy"]
    page.table(header, [*rows, ["The rule", *[rule] * len(CHOICES)]], "width")

    page.text("In loopjax solve, each copy stops once it halts.")
    rows = [
        [
            _title(part),
            part.where(metric="halted_correct").summary(PERCENT),
            part.where(metric="halted_segments").summary(".1f"),
        ]
        for part in (by_way[DEEP], by_way[WIDE])
    ]
    page.table(["With halting", "Solved", "Segments in all"], rows, "halting")

    chosen = results.where(metric="by_halting")
    rivals = {DEEP: "one long run", DEEP_AND_NOISY: "one long run with the same noise"}
    claims = [
        compare(
            f"Copies that the halting head chooses among beat {rival}",
            "None at equal cost",
            chosen.where(way=WIDE),
            chosen.where(way=way),
            floor=rule,
            style=PERCENT,
        )
        for way, rival in rivals.items()
    ]
    page.claims(claims)


def study_of(config: ConfigDict, seeds: int) -> loopjax.Study:
    return loopjax.Study(
        title="Wider or deeper (puzzles:wide)",
        config=config,
        conditions={"trm": {}},
        seeds=seeds,
        options=OPTIONS,
        measure=measure,
        report=report,
        check=check,
    )


def _title(part: loopjax.Results) -> str:
    [way], [count], [loops] = (part.distinct(name) for name in ("way", "copies", "loop"))
    noise = "" if way == DEEP else ", with noise"
    return f"{count} {'copies' if count > 1 else 'run'} of {loops} segments{noise}"
