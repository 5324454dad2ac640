"""The Mealy study's page. Every statement on it is computed from the results."""

import numpy as np

from loopjax.report import figures
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax_experiments.mealy.measure import swap_position

PERCENT = ".1%"


def report(results: Results, page: Page) -> None:
    length, states = results.config.task.length, results.config.task.states
    page.text(
        "A looped transformer reads the table of a random Mealy machine, a start state and "
        f"H = {length} actions, and must give the state and output after the last. "
        f"Machine sizes: {states} states. Every figure is on machines that training never draws."
    )
    _findings(results, page, length)
    _compute(results, page, length)
    _retain(results, page, length)
    _reuse(results, page, length)
    _published(results, page, length)


def _findings(results: Results, page: Page, length: int) -> None:
    for condition in results.learned().distinct("condition"):
        own = results.learned().where(condition=condition)
        endpoint = own.where(metric="endpoint_accuracy", length=length)
        frozen = own.where(metric="frozen_accuracy")
        delays = sorted(frozen.distinct("delay"))
        swaps = own.where(metric="swap_success")
        page.finding(
            f"{condition} answers {own.where(metric='exit_accuracy').mean():.1%} at loop "
            f"{own.where(metric='exit_loop').mean():.0f}, "
            f"{endpoint.where(loop=2 * length).mean():.1%} at loop {2 * length} and "
            f"{endpoint.where(loop=4 * length).mean():.1%} at loop {4 * length}. "
            + (f"{swaps.mean():.1%} of frontier swaps follow the source. " if swaps.rows else "")
            + "".join(
                f"Frozen {delay} loops after arrival: {frozen.where(delay=delay).mean():.1%}. "
                for delay in delays[:1] + delays[1:][-1:]
            )
        )
    if floors := results.where(metric="guess_accuracy").values():
        page.finding(f"The best guess from the table and the last action scores {floors[0]:.1%}.")


def _compute(results: Results, page: Page, length: int) -> None:
    page.heading("Compute")
    conditions = results.where(metric="position_accuracy").distinct("condition")
    if not conditions:
        return
    with figures.styled():
        figure, all_axes = figures.panels(len(conditions), columns=4, height=3.2)
        for axes, condition in zip(all_axes, conditions, strict=True):
            own = results.where(condition=condition)
            shown, seeds = own.learned() if own.learned().rows else own, own.distinct("seed")
            image = figures.heat_map(
                axes, shown.where(metric="position_accuracy"), "position", "loop"
            )
            frontier = own.learned().where(metric="frontier_loop")
            reached = sorted(frontier.distinct("position"))
            loops = np.array([frontier.where(position=k).mean() for k in reached])
            axes.plot(reached, loops, "r.-", lw=0.8)
            learned = len(own.learned().distinct("seed"))
            axes.set_title(f"{condition}\n{learned} of {len(seeds)} seeds learned", fontsize=9)
        figures.colour_bar(figure, image, all_axes, "accuracy")
        page.figure(
            "accuracy_map",
            figure,
            "Accuracy of each position after each loop, over the seeds that learned (over all, "
            "where none did). Red is the frontier: the first loop at which a position is right.",
        )
    page.curves(
        "arrival",
        {"Mean arrival loop": results.where(metric="arrival_loop")},
        "position",
        caption="An answer arrives at the last loop that changes it, up to the trained exit.",
    )


def _retain(results: Results, page: Page, length: int) -> None:
    page.heading("Retain")
    endpoint = results.where(metric="endpoint_accuracy")
    exact = results.where(metric="trajectory_exact")
    page.curves(
        "retention",
        {"Last answer right": endpoint.where(length=length), "Every answer right": exact},
        "loop",
        percent=True,
        marks={"H": length, "2H": 2 * length},
        caption=f"Traces of the trained length, H = {length}, run for up to 4H loops.",
    )
    columns = {
        "at the trained exit": results.where(metric="exit_accuracy"),
        "at 2H": endpoint.where(length=length, loop=2 * length),
        "at 4H": endpoint.where(length=length, loop=4 * length),
        "every answer at 2H": exact.where(loop=2 * length),
    }
    page.summary_table(columns, PERCENT)
    on_frontier = Results(
        [row for row in endpoint.rows if row["loop"] == row["length"]], results.runs, results.config
    )
    page.curves(
        "lengths",
        {
            "Read at loop = length": on_frontier,
            f"Read at loop {4 * length}": endpoint.where(loop=4 * length),
        },
        "length",
        percent=True,
        marks={"H": length},
        caption="Endpoint accuracy by the length of the trace. Those past H were never trained.",
    )


def _reuse(results: Results, page: Page, length: int) -> None:
    page.heading("Reuse")
    position = swap_position(length)
    page.curves(
        "swap_and_reset",
        {
            "Swap: the last answer follows the source": results.where(
                metric="swap_success_by_loop"
            ),
            "Reset by one loop: the last answer is right": results.where(metric="reset_accuracy"),
        },
        "loop",
        percent=True,
        marks={"loop = position": position},
        caption=f"The vector at position {position} is replaced once, after the loop shown. Swaps "
        f"count the {max(results.where(metric='swap_pairs').values(), default=0):.0f} pairs "
        "whose exact executions end in different answers.",
    )
    off = results.where(metric="off_frontier_swap_success")
    columns = {f"swap at loop {position}": results.where(metric="swap_success")}
    columns |= {f"control: loop {loop}": off.where(loop=loop) for loop in off.distinct("loop")}
    page.summary_table(columns, PERCENT)
    frozen = results.where(metric="frozen_accuracy")
    page.curves(
        "freeze",
        {
            "All positions frozen": frozen,
            f"Positions 1 to {position} frozen": results.where(metric="prefix_frozen_accuracy"),
            "Nothing frozen: the prediction is cached": results.where(metric="cached_accuracy"),
            "Position k frozen at loop k + delay": results.where(metric="frontier_frozen_accuracy"),
        },
        "delay",
        percent=True,
        caption="Endpoint accuracy when each position is frozen this many loops after its answer "
        "arrives, or in the last panel after the loop of its own number. A frozen position still "
        "runs its layers; it has not exited.",
    )
    delays = frozen.distinct("delay")
    page.summary_table({f"frozen, delay {d}": frozen.where(delay=d) for d in delays}, PERCENT)


def _published(results: Results, page: Page, length: int) -> None:
    page.heading("Beside the paper")
    page.text(
        "The published figures are from a different scale unless this is mealy:paper: H = 32, "
        "width 128, 132,000 steps of 256 traces, machines of up to 8 states. Here "
        f"H = {length}, width {results.config.model.width}, {results.config.train.steps:,} steps "
        f"of {results.config.train.batch_size}."
    )
    twice = {"length": length, "loop": 2 * length}
    endpoint = ("Last answer at loop 2H", {"metric": "endpoint_accuracy", **twice})
    exact = ("Every answer at loop 2H", {"metric": "trajectory_exact", **twice})
    swap = ("Frontier swaps that follow", {"metric": "swap_success"})
    frozen = [(f"Frozen, delay {d}", {"metric": "frozen_accuracy", "delay": d}) for d in (0, 2)]
    published: list[tuple[tuple[str, dict], str, str]] = [
        (endpoint, "final_only", "22.3%"),
        (endpoint, "sampled_prefix", "99.8%"),
        (endpoint, "matched_random_exit", "97.9%"),
        (exact, "sampled_prefix", "96.0%"),
        (exact, "all_prefix", "74.3%"),
        (swap, "final_only", "100% (237 pairs)"),
        (frozen[0], "sampled_prefix", "4.1%"),
        (frozen[1], "sampled_prefix", "99.8%"),
    ]
    rows = [
        [label, name, figure, results.where(condition=name, **cells).summary(PERCENT)]
        for (label, cells), name, figure in published
        if name in results.distinct("condition")
    ]
    if learned := results.where(metric="learned", condition="progressive").values():
        ours = f"{sum(learned):.0f} of {len(learned)}"
        rows.append(["Seeds that learn", "progressive", "1 of 3", ours])
    page.table(["measurement", "condition", "published (H = 32)", f"here (H = {length})"], rows)
