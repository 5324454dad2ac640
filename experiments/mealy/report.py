"""The Mealy study's page. Every statement on it is computed from the results."""

import numpy as np

from loopjax.report import figures
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax_experiments.mealy.claims import claims
from loopjax_experiments.mealy.measure import swap_position

PERCENT = ".1%"
MACHINES = {
    "random": "a Mealy machine with random transitions",
    "permutation": "a Mealy machine whose inputs permute its states",
}
# The prefix of a clock's metrics, and when it stops a position.
CLOCKS = {"appearance_": "first appears", "": "last changes"}
MEANINGS = {
    "final_only": "Only the last answer is supervised, after H loops",
    "all_prefix": "The answer after every action is supervised, after H loops",
    "sampled_prefix": "The answer after one random action is supervised, after H loops",
    "slack": "As final_only, with H + 4 loops",
    "jitter": "As final_only, with a random H to H + 8 loops. Scored at H + 4",
    "progressive": "As matched_random_exit, but the first few loops get no gradient",
    "matched_random_exit": "As final_only, with a random 1 to H + 8 loops. Scored at H + 8",
    "little_decay": "As sampled_prefix, with a weak weight decay of 0.01",
    "little_decay_adamw": "As little_decay, with AdamW",
    "little_decay_longer": "As little_decay, trained twice as long",
}


def report(results: Results, page: Page) -> None:
    task = results.config.task
    length, states = task.length, " or ".join(map(str, np.atleast_1d(task.states)))
    machine = MACHINES[task.get("transitions", "permutation")]
    page.text(
        f"A looped transformer reads the table of {machine}, "
        f"a start state and H = {length} actions, and must give the state and output after the "
        f"last. Machines have {states} states, and every figure is for held-out machines."
    )
    page.conditions(MEANINGS)
    _findings(results, page, length)
    _compute(results, page, length)
    _retain(results, page, length)
    _reuse(results, page, length)
    _freeze(results, page, length)
    _published(results, page, length)


def _findings(results: Results, page: Page, length: int) -> None:
    for condition in results.learned().distinct("condition"):
        own = results.learned().where(condition=condition)
        endpoint = own.where(metric="endpoint_accuracy", length=length)
        frozen = own.where(metric="appearance_frozen_accuracy", delay=0)
        page.finding(
            f"{condition} gets {own.where(metric='exit_accuracy').mean():.1%} right at loop "
            f"{own.where(metric='exit_loop').mean():.0f}, "
            f"{endpoint.where(loop=2 * length).mean():.1%} at loop {2 * length} and "
            f"{endpoint.where(loop=4 * length).mean():.1%} at loop {4 * length}."
            + (
                f" With each state frozen as its answer appears, it gets {frozen.mean():.1%}."
                if frozen.rows
                else ""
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
        {
            "The loop at which an answer first appears": results.where(metric="appearance_loop"),
            "The mean loop of its last change": results.where(metric="arrival_loop"),
        },
        "position",
        caption="A straight line on the left means one position for each loop. A model that "
        "forgets goes on changing its answers, which lifts its line on the right.",
    )
    page.text("Training lengthens the traces in stages. This is how far it got, and when.")
    columns = {
        "stage reached": results.where(metric="curriculum_stage"),
        "by step": results.where(metric="curriculum_step"),
        "loop of the last answer": results.where(metric="appearance_loop", position=length),
    }
    page.summary_table(columns, ".0f", "curriculum")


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
        caption=f"Traces of the trained length, H = {length}, run for up to 4H loops. A line "
        "that stays high keeps its answer.",
    )
    columns = {
        "at the trained depth": results.where(metric="exit_accuracy"),
        "at loop 2H": endpoint.where(length=length, loop=2 * length),
        "at loop 4H": endpoint.where(length=length, loop=4 * length),
        "floor": results.where(metric="guess_accuracy"),
        "all answers at loop 2H": exact.where(loop=2 * length),
    }
    page.summary_table(columns, PERCENT, "retention")
    longer = endpoint.where(length=2 * length)
    page.text(f"These traces have {2 * length} actions, twice as many as any in training.")
    columns = {f"at {n}H": longer.where(loop=n * length) for n in (2, 4)}
    page.summary_table(columns, PERCENT, "longer")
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
        caption="Accuracy of the last answer. A line that stays high past H solves longer traces "
        "than it was trained on.",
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
        caption=f"The vector at position {position} is replaced once, after the loop shown, by "
        "another trace's or by its own of a loop before. A peak on the left, or a dip on the "
        "right, marks the loop at which later positions read it. Swaps "
        f"count the {max(results.where(metric='swap_pairs').values(), default=0):.0f} pairs "
        "whose exact executions end in different answers.",
    )
    off = results.where(metric="off_frontier_swap_success")
    columns = {f"swap at loop {position}": results.where(metric="swap_success")}
    columns |= {f"control: loop {loop}": off.where(loop=loop) for loop in off.distinct("loop")}
    columns["still followed at 2H"] = results.where(metric="swap_success_at_2h")
    columns["exact continuation"] = results.where(metric="swap_continuation_exact")
    columns[f"right after a reset at loop {position}"] = results.where(
        metric="reset_accuracy", loop=position
    )
    page.summary_table(columns, PERCENT, "swaps")


def _freeze(results: Results, page: Page, length: int) -> None:
    prefix, panels = swap_position(length), {}
    for clock, when in CLOCKS.items():
        for metric, which in (("frozen", "All"), ("prefix_frozen", f"The first {prefix}")):
            part = results.where(metric=f"{clock}{metric}_accuracy")
            panels[f"{which} frozen when the answer {when}"] = part
            if delays := part.distinct("delay"):
                page.text(
                    f"{which} positions are frozen some loops after their answer {when}. This is "
                    "how often the last answer is then right."
                )
                columns = {f"delay {delay}": part.where(delay=delay) for delay in delays}
                page.summary_table(columns, PERCENT, clock + metric)
    page.curves(
        "freeze",
        panels,
        "delay",
        percent=True,
        caption="How often the last answer is right when positions are frozen this many loops "
        "later. A line that starts low means that an answer appears before its state is safe "
        "to hold.",
    )
    page.curves(
        "errors",
        {
            "Frozen as it appears": results.where(
                metric="appearance_frozen_position_accuracy", delay=0
            )
        },
        "position",
        percent=True,
        caption="The accuracy of each position when all are frozen. Errors begin where a line "
        "first falls.",
    )
    cached = results.where(metric="appearance_cached_exact")
    if delays := cached.distinct("delay"):
        page.text(
            "The control reads each answer at the same loop and lets the state run on. These are "
            "the traces in which every answer is then right."
        )
        page.summary_table({f"delay {d}": cached.where(delay=d) for d in delays}, PERCENT, "cached")


def _published(results: Results, page: Page, length: int) -> None:
    page.heading("Beside the paper")
    page.text(
        "The published figures are from a different scale unless this is mealy:paper: H = 32, "
        "width 128, 132,000 steps of 256 traces, machines of up to 8 states. Here "
        f"H = {length}, width {results.config.model.width}, {results.config.train.steps:,} steps "
        f"of {results.config.train.batch_size}."
    )
    page.claims(claims(results))
