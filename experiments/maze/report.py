"""The maze study's page. Every statement on it is computed from the results."""

import numpy as np

from loopjax.report import figures
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax_experiments.maze.task import draw_mazes

PERCENT = ".1%"
PUBLISHED = {0: "0 of 32", 4: "32 of 32"}


def report(results: Results, page: Page) -> None:
    size, loops = results.config.task.size, results.config.model.loops
    solved, frozen = results.where(metric="maze_accuracy"), results.where(metric="frozen_accuracy")
    sizes = {f"{n} x {n}" + " (trained)" * (n == size): n for n in solved.distinct("size")}
    for label, n in sizes.items():
        own = frozen.learned().where(size=n)
        if own.rows:
            horizon, delays = own.distinct("loop")[0], sorted(own.distinct("delay"))
            first, last = (own.where(delay=delay).mean() for delay in (delays[0], delays[-1]))
            page.finding(
                f"{label}: {solved.where(size=n, loop=horizon).mean():.1%} of mazes are solved at "
                f"loop {horizon}. If each pixel is frozen once its answer arrives, {first:.1%} are "
                f"solved with a delay of {delays[0]}, and {last:.1%} with a delay of {delays[-1]}."
            )

    _examples(page, size)
    page.heading("Solving")
    page.curves(
        "solved",
        {label: solved.where(size=n) for label, n in sizes.items()},
        "loop",
        percent=True,
        marks={"trained depth": loops},
        caption="The share of fresh mazes with every open pixel right. A line that goes on rising "
        "past the trained depth gains from thinking for longer.",
    )
    page.heading("Freezing")
    page.curves(
        "freeze",
        {label: frozen.where(size=n) for label, n in sizes.items()},
        "delay",
        percent=True,
        caption="Mazes solved when each open pixel is frozen this many loops after its answer last "
        "changes. A line that starts low means that its neighbours still needed its state to move.",
    )
    page.text(
        "Only a whole run can tell when an answer has arrived, so the table also stops each pixel "
        "when it is first sure. The control keeps only its answer then, and lets its state run on."
    )
    shown = {
        "No intervention": ("maze_accuracy", None),
        "Frozen at the answer's last change": ("frozen_accuracy", 0),
        "Frozen 4 loops later": ("frozen_accuracy", 4),
        "Frozen when confident": ("sure_frozen_accuracy", 0),
        "Control: read when confident, not frozen": ("sure_cached_accuracy", 0),
    }
    at = [{"size": n, "loop": frozen.where(size=n).distinct("loop")[0]} for n in sizes.values()]
    rows = [
        [title, *(results.where(metric=metric, delay=delay, **own).summary(PERCENT) for own in at)]
        for title, (metric, delay) in shown.items()
    ]
    floors = (results.where(metric="guess_accuracy", size=n) for n in sizes.values())
    rows.append(["Floor: mark every open pixel", *(floor.summary(PERCENT) for floor in floors)])
    page.table(["Mazes solved", *sizes], rows, "freeze")

    page.heading("Beside the paper")
    page.text(
        "The published counts are for Bansal et al.'s released network (width 128, 30 loops) on "
        f"their mazes: a different scale. Here width {results.config.model.width}, {loops} loops."
    )
    page.table(
        ["mazes solved", "published", *(f"here, {label}" for label in sizes)],
        (
            [
                f"frozen, delay {delay}",
                figure,
                *(frozen.where(size=n, delay=delay).summary(PERCENT) for n in sizes.values()),
            ]
            for delay, figure in PUBLISHED.items()
        ),
    )


def _examples(page: Page, size: int, count: int = 5) -> None:
    mazes = draw_mazes("evaluation", count, size)
    with figures.styled():
        figure, all_axes = figures.panels(count, columns=count, height=2)
        for axes, image, path in zip(all_axes, mazes["inputs"], mazes["targets"], strict=True):
            on_path = (path > 0) & image.all(-1)
            axes.imshow(np.where(on_path[..., None], (0.6, 0.8, 1.0), image))
            axes.set_axis_off()
        page.figure("mazes", figure, "The task: mark the path (blue) from green to red.")
