"""The halting study's page. Every statement on it is computed from the results."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from loopjax.halting.readouts import ORACLE
from loopjax.report import figures
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax_experiments.halting.claims import JOINT, PRIOR, claims
from loopjax_experiments.halting.measure import FRONT, TARGET, TIMED_READOUT

PERCENT, DEPTH = ".1%", ".2f"
ACROSS = 5  # trajectories in a table
# One readout of each kind is drawn. The tables have them all.
DRAWN = ("fixed", "top1", "kl", "hidden_l2", "gate", "refit_mlp")
HEADLINE = ("last", "geometric_prior", "joint_linear", "one_loop")
SUMMARISED = ("fixed", "top1", "gate", "refit_mlp")
STYLES: dict[str, dict] = {
    **{name: {"color": c, "lw": 1.2} for name, c in zip(DRAWN, figures.COLOURS, strict=False)},
    FRONT: {"color": "black", "lw": 3, "alpha": 0.2},
    ORACLE: {"color": "black", "lw": 1, "ls": "--"},
}
TASKS = {"mano": "MANO", "parity": "Parity"}
MEANINGS = {
    "last": "Only the last loop is supervised",
    "uniform_prior": "Every loop is supervised, with equal weights",
    "geometric_prior": "The prior: each loop's loss has a fixed weight, falling geometrically",
    "joint_linear": "A linear gate learns to weight the losses, with an entropy bonus of 0.05",
    "joint_mlp": "As joint_linear, with an MLP for the gate",
    **{f"joint_linear_beta_{b}": f"As joint_linear, with a bonus of {b}" for b in (0.01, 0.2, 1)},
    "joint_kl": "As joint_linear, with a penalty of 0.05 on the KL from a geometric prior instead",
    "joint_kl_beta_1": "As joint_linear, with a penalty of 1 on the KL from the prior instead",
    "one_loop": "The control, which has one loop",
}
READOUTS = (
    "The readout fixed stops all questions at one loop, and gate is the model's own gate. top1, "
    "margin and entropy read the prediction's confidence. kl, logit_change, hidden_l2 and "
    "hidden_cosine read how much the last loop changed. refit_linear and refit_mlp are new gates "
    "on the frozen model. pareto_front is whichever of those is best in validation, and oracle "
    "knows the answers."
)


def report(results: Results, page: Page) -> None:
    page.text(
        "Each model is trained in one way, which fixes its trajectory, and is then stopped early "
        "by every readout. A depth is the mean loop at which test questions exit, at the cheapest "
        "threshold that gets 95% of the validation questions right. Less is better."
    )
    page.conditions(MEANINGS, results.distinct("trajectory"))
    page.text(READOUTS)
    for task in results.distinct("task"):
        own = results.where(task=task)
        _findings(own, page, task)
        page.heading(TASKS[task])
        _tables(own, page, task)
        _figures(own, page, task)
    if results.where(metric="latency").rows:
        page.heading("Latency")
        _latency(results, page)
    page.heading("Beside the paper")
    page.text("The published figures are from a different scale: larger models and harder tasks.")
    page.claims(claims(results))


def _findings(results: Results, page: Page, task: str) -> None:
    accuracy, depths = (results.learned().where(metric=m) for m in ("accuracy", "depth_at_95"))
    names = accuracy.distinct("trajectory")
    for name in [name for name in names if name in HEADLINE] or names:
        text = f"{TASKS[task]}: {name} gets {accuracy.where(trajectory=name).mean():.1%} right."
        for readout, label in ((FRONT, "the best readout"), ("gate", "its own gate")):
            if (own := depths.where(trajectory=name, readout=readout)).rows:
                text += f" With {label}, the depth for 95% is {own.summary(DEPTH)}."
        page.finding(text)


def _loops(results: Results) -> int:
    """A task may change the config's number of loops."""
    return max(results.where(metric="accuracy_by_loop").distinct("loop"), default=0)


def _tables(results: Results, page: Page, task: str) -> None:
    depths = results.where(metric="depth_at_95")
    columns = {
        "accuracy": (results.where(metric="accuracy"), PERCENT),
        **{
            f"depth for 95%, {readout}": (depths.where(readout=readout), DEPTH)
            for readout in SUMMARISED
        },
    }
    rows = (
        [name, *(part.where(trajectory=name).summary(style) for part, style in columns.values())]
        for name in results.distinct("trajectory")
    )
    floor = "".join(format(v, PERCENT) for v in results.where(metric="guess_accuracy").values()[:1])
    header = ["trajectory", *columns]
    header[1] += f" (floor {floor})" * bool(floor)
    page.table(header, rows, task)
    if distinct := results.where(metric="distinct_questions").values():
        page.text(
            f"The test set holds {distinct[0]:,.0f} questions of which no two are equivalent."
        )
    reached, names = results.where(metric="accuracy_at_95"), depths.distinct("trajectory")
    readouts = sorted(depths.distinct("readout"), key=lambda r: r in (FRONT, ORACLE))
    if compared := [name for name in (PRIOR, JOINT) if name in names]:
        page.text("A threshold that reaches 95% in validation may fall short of it in the test.")
        columns = {}
        for name in compared:
            columns[f"{name}: depth"] = depths.where(trajectory=name), DEPTH
            columns[f"{name}: test accuracy"] = reached.where(trajectory=name), PERCENT
        rows = (
            [readout, *(own.where(readout=readout).summary(form) for own, form in columns.values())]
            for readout in readouts
        )
        page.table(["Readout", *columns], rows, f"{task}_readouts")
    for part, title, style in ((depths, "depth for 95%", DEPTH), (reached, "accuracy", PERCENT)):
        if part.rows:
            page.text(f"This is the {title} on the test questions, for every readout.")
        for first in range(0, len(names), ACROSS):
            shown = {name: part.where(trajectory=name) for name in names[first:][:ACROSS]}
            rows = (
                [readout, *(own.where(readout=readout).summary(style) for own in shown.values())]
                for readout in readouts
            )
            page.table(["Readout", *shown], rows)


def _figures(results: Results, page: Page, task: str) -> None:
    by_loop = results.where(metric="accuracy_by_loop")
    page.curves(
        f"{task}_by_loop",
        {"Accuracy after each loop": by_loop},
        "loop",
        percent=True,
        caption="A line that rises sooner can exit sooner.",
    )
    for metric, x, caption in (
        (
            "accuracy_by_depth",
            "depth",
            "Accuracy against mean exit depth. A readout that is further to the upper left is "
            "better.",
        ),
        (
            "exit_depth",
            "difficulty",
            "Mean exit depth for 95%. A rising line spends more on hard ones.",
        ),
    ):
        part = results.learned().where(metric=metric)
        if not (names := part.distinct("trajectory")):
            continue
        with figures.styled():
            figure, all_axes = figures.panels(len(names), columns=3)
            entries: dict = {}
            for axes, name in zip(all_axes, names, strict=True):
                entries |= _lines(axes, part.where(trajectory=name), x)
                axes.set_title(name)
                if axes is not all_axes[0]:
                    axes.sharey(all_axes[0])
            figures.legend(figure, entries)
            page.figure(f"{task}_{metric}", figure, f"{caption} Means of the seeds that learned.")


def _lines(axes: Axes, results: Results, x: str) -> dict:
    entries, key = {}, "budget" if x == "depth" else x
    for readout, style in STYLES.items():
        own = results.where(readout=readout)
        groups = [own.where(**{key: value}).rows for value in sorted(own.distinct(key))]
        if groups:
            xs, ys = ([np.mean([r[c] for r in rows]) for rows in groups] for c in (x, "value"))
            (entries[readout],) = axes.plot(xs, ys, marker="." * (readout != FRONT), ms=3, **style)
    axes.grid(alpha=0.2)
    if x == "depth":
        axes.axhline(TARGET, color="#888888", lw=0.6)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set(xlabel="mean exit depth")
    else:
        axes.xaxis.set_major_locator(figures.whole_numbers())
        axes.set(xlabel=x, ylabel="mean exit depth")
    return entries


def _latency(results: Results, page: Page) -> None:
    latency = results.where(metric="latency")
    if not latency.rows:
        return
    agree = min(results.where(metric="exits_as_recorded").values())
    page.finding(f"Real exits that equal the recorded ones, in the worst timed run: {agree:.2%}.")
    with figures.styled():
        figure, [axes] = figures.panels(1, columns=1, height=3.4)
        for task, colour in zip(latency.distinct("task"), figures.COLOURS[::2], strict=False):
            own = latency.where(task=task)
            axes.plot([r["depth"] for r in own.rows], own.values(), ".", color=colour, label=task)
            axes.plot([0, _loops(results.where(task=task))], [0, 1], color=colour, lw=0.8)
        axes.set(xlabel="mean exit depth", ylabel="time, as a share of a run with no exit")
        axes.legend()
        caption = (
            f"Scoring the test questions as one batch, with the readout {TIMED_READOUT}. "
            "On a line, time is in proportion to depth."
        )
        page.figure("latency", figure, caption)
