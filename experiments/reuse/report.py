"""The reuse study's tables and figures."""

import numpy as np

from loopjax import Page, Results
from loopjax.report import figures

STOPS = {
    "online": "frozen when sure",
    "frozen": "frozen at arrival",
    "exited": "exited at arrival",
}
MEANINGS = {
    "mealy_ordinary": "No position stops in training",
    "mealy_arrival": "In most sequences, every action is frozen when its answer arrives",
    "mealy_confidence": "In most sequences, every action is frozen when it is sure",
    "mealy_random": "In most sequences, a quarter of the actions are frozen at random loops",
    "lm_ordinary": "No token exits in training",
    "lm_half": "No token exits, and the model has half the loops",
    "lm_random": "Half of the tokens exit, at random from loop 2 on",
    "lm_near_half": "Every token exits, within a loop of half depth",
    "lm_confidence": "Every token exits when it is sure, from loop 2 on",
    "lm_gate": "A quarter of the tokens exit at random, and the objective is that of a gate",
}


def report(results: Results, page: Page) -> None:
    page.text(
        "If some positions stop early in training, do the others learn to read such states? A "
        "frozen position holds its state and still runs its layers. One that has exited runs none."
    )
    page.conditions(MEANINGS)
    if (retention := results.where(metric="endpoint_accuracy")).rows:
        _machines(results, retention, page)
    if results.where(metric="full_loss").rows:
        _text(results, page)


def _machines(results: Results, retention: Results, page: Page) -> None:
    deepest = max(retention.distinct("loop"))
    columns = {f"at {n} loops": retention.where(loop=n) for n in (deepest // 4, deepest)}
    columns |= {title: results.where(metric=f"{s}_accuracy", delay=0) for s, title in STOPS.items()}
    columns["frozen a loop after it is sure"] = results.where(metric="online_accuracy", delay=1)
    columns["floor"] = results.where(metric="guess_accuracy")
    page.heading("Mealy machines")
    page.text(
        f"A trace has H = {deepest // 4} actions, and the model is trained for as many loops. An "
        "answer arrives at the last loop that changes it, which only a whole run can tell. It is "
        "sure once its probability reaches a threshold, which can be read as the model runs."
    )
    table = {
        name: [part.where(condition=name).summary(".1%") for part in columns.values()]
        for name in retention.distinct("condition")
    }
    for name, (trained, retained, online, *_) in table.items():
        page.finding(
            f"{name} answers {trained} at its trained depth, {retained} at four times that, and "
            f"{online} if each state is frozen when the model is sure of it."
        )
    rows = ([name, *cells] for name, cells in table.items())
    page.table(["Last answer right", *columns], rows, "machines")
    page.curves(
        "reuse_delay",
        {title: results.where(metric=f"{form}_accuracy") for form, title in STOPS.items()},
        "delay",
        percent=True,
        caption="How often the last answer is right if every action stops this many loops later. "
        "A line that starts high is safe to stop at once.",
    )
    marks = {"H": deepest // 4}
    page.curves(
        "reuse_retention",
        {"last answer": retention},
        "loop",
        percent=True,
        marks=marks,
        caption="A line that stays high past the trained depth keeps its answer.",
    )


def _text(results: Results, page: Page) -> None:
    page.heading("Language model")
    ordinary = results.where(condition="lm_ordinary")

    def against(metric: str, base: str, offset: int, **where: object) -> Results:
        """Each value over the ordinary model's at the same seed."""
        bases = {row["seed"]: row["value"] for row in ordinary.where(metric=base).rows}
        rows = [row for row in results.where(metric=metric, **where).rows if row["seed"] in bases]
        relative = [{**row, "value": row["value"] / bases[row["seed"]] - offset} for row in rows]
        return Results(relative, results.runs, None)

    columns = {
        "loss at full depth": (results.where(metric="full_loss"), ".4f"),
        "over ordinary": (against("full_loss", "full_loss", 1), "+.2%"),
        "FLOPs": (against("full_flops", "full_flops", 0), ".1%"),
    }
    delays = results.where(metric="exit_loss").distinct("delay")
    for delay in delays:
        columns |= {
            f"exit, delay {delay}": (against("exit_loss", "full_loss", 1, delay=delay), "+.2%"),
            f"FLOPs, delay {delay}": (against("exit_flops", "full_flops", 0, delay=delay), ".1%"),
        }
    names = results.where(metric="full_loss").distinct("condition")
    cells = {n: [part.where(condition=n).summary(s) for part, s in columns.values()] for n in names}
    for name, (loss, over, _, *exits) in cells.items():
        text = f"{name}: a loss of {loss} at full depth, {over} from the ordinary model's"
        if exits and exits[0] != "n/a":
            text += f"; with exits, {exits[0]} at {exits[1]} of its FLOPs"
        page.finding(f"{text}.")
    page.table(["Condition", *columns], ([name, *own] for name, own in cells.items()))
    page.text(
        "Each exit is the best of the readouts within the share of FLOPs, which counts the "
        "readout. It is chosen on alternate windows of the validation text, and measured on the "
        "others, with real exits by token."
    )
    _depth_figure(results, names, delays, page)


def _depth_figure(results: Results, names: list[str], delays: list[int], page: Page) -> None:
    """A line for each seed, since each has mean depths of its own."""
    panels = {"all tokens stop together": (results.where(metric="loss_by_loop"), "loop")}
    for delay in delays:
        own = results.where(metric="loss_by_depth", delay=delay)
        panels[f"real exits, delay {delay}"] = (own, "depth")
    least = min(results.where(metric="full_loss").values())
    with figures.styled():
        figure, all_axes = figures.panels(len(panels), columns=3, height=3.6)
        entries = {}
        for axes, (title, (part, x)) in zip(all_axes, panels.items(), strict=True):
            for name, colour in zip(names, figures.COLOURS, strict=False):
                for seed in part.where(condition=name).distinct("seed"):
                    rows = part.where(condition=name, seed=seed).rows
                    points = np.transpose(sorted((row[x], row["value"]) for row in rows))
                    (entries[name],) = axes.plot(*points, ".-", color=colour, linewidth=0.9)
            axes.set(title=title, xlabel="mean depth", ylim=(0.99 * least, 1.15 * least))
            axes.grid(alpha=0.2)
        all_axes[0].set_ylabel("loss, in nats")
        figures.legend(figure, entries)
        page.figure(
            "reuse_depth", figure, "Loss against mean depth, for each seed. Lower left is better."
        )
