"""The puzzle study's page. Every statement on it is computed from the results."""

import dataclasses

from loopjax import Page, Results
from loopjax_experiments.puzzles.measure import AS_TRAINED, REACH

PERCENT = ".1%"
MEANINGS = {
    "trm": "The Tiny Recursive Model, which improves its answer in rounds called segments",
    "hrm": "The Hierarchical Reasoning Model, whose answer has blocks of its own",
    "one_pass": "A plain model with the parameters of trm",
    "unshared": "A plain model with the FLOPs of one segment of trm",
    "no_deep_supervision": "As trm, with one segment for each puzzle in training",
}


def report(results: Results, page: Page) -> None:
    names, loops = results.distinct("condition"), results.config.model.loops
    solved = results.where(metric="solved")
    levels = solved.distinct("difficulty")

    def at(name: str, depth: int, difficulty: str = AS_TRAINED) -> str:
        """A model with no loop has one depth."""
        own = solved.where(condition=name, difficulty=difficulty)
        return own.where(loop=min(depth, max(own.distinct("loop"), default=1))).summary(PERCENT)

    def by_rule(difficulty: str) -> str:
        own = results.where(metric="solved_by_rule", condition=names[0], difficulty=difficulty)
        return f"{own.mean() or 0:{PERCENT}}"

    for name in names:
        further = f", and {at(name, REACH * loops)} at {REACH} times its depth"
        recurs = solved.where(condition=name, loop=2).rows
        page.finding(
            f"{name} solves {at(name, loops)} of held-out puzzles{further * bool(recurs)}."
        )

    page.finding(f"A rule that learns nothing solves {by_rule(AS_TRAINED)}.")
    page.conditions(MEANINGS)
    page.heading("Depth")
    page.text(
        "A puzzle is solved if every cell is right, so guessing solves none. The rule fills any "
        "cell that has one digit left, for as long as there is one, and learns nothing."
    )
    depths = sorted({1, loops, REACH * loops})
    rows = [[name, *(at(name, depth) for depth in depths)] for name in names]
    rows.append(["The rule", *[by_rule(AS_TRAINED)] * len(depths)])
    page.table(["Solved", *(f"{n} segment{'s' * (n > 1)}" for n in depths)], rows, "depth")
    by_segment = dataclasses.replace(
        solved, rows=[{**r, "segment": r["loop"]} for r in solved.rows]
    )
    page.curves(
        "solved",
        {level.capitalize(): by_segment.where(difficulty=level) for level in levels},
        "segment",
        percent=True,
        marks={"trained depth": loops},
        caption="Puzzles solved after each segment. A line that rises is using its depth.",
    )

    if levels[1:]:
        page.heading("Difficulty")
        page.text(
            f"These have fewer clues, and are given {REACH * loops} segments. The rule solves an "
            "easy one. A medium one also needs digits that have one place left, and a hard one "
            "needs more."
        )
        rows = [[name, *(at(name, REACH * loops, level) for level in levels[1:])] for name in names]
        page.table(
            ["Solved", *levels[1:]], [*rows, ["The rule", *map(by_rule, levels[1:])]], "grades"
        )

    frozen = results.where(metric="frozen_solved")
    if not (recurring := frozen.distinct("condition")):
        return
    page.heading("Halting, retaining and freezing")
    page.text(
        f"A puzzle is retained if it is solved by segment {loops} and still solved at "
        f"{REACH * loops}. In a freeze, each cell's states are held from some segments after its "
        "answer last changes, while the other cells go on reading them."
    )
    columns = {
        "solved on halting": (results.where(metric="halted_solved"), PERCENT),
        "segments on halting": (results.where(metric="halted_segments"), ".1f"),
        "retained": (results.where(metric="retained"), PERCENT),
        **{
            f"frozen, delay {n}": (frozen.where(delay=n), PERCENT) for n in frozen.distinct("delay")
        },
    }
    rows = [
        [name, *(part.where(condition=name).summary(style) for part, style in columns.values())]
        for name in recurring
    ]
    page.table(["Condition", *columns], rows, "lasting")
