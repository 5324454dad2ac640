"""The scaling study's page. Every statement on it is computed from the results."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopjax import Page, Results
from loopjax.errors import counted
from loopjax.report import figures
from loopjax.report.results import Row
from loopjax_experiments.scaling import law
from loopjax_experiments.scaling.grid import costs
from loopjax_experiments.scaling.law import Law, Sizes

HELD_OUT = "held_out"
MEANINGS = {
    r"width\d+_loops\d+": "One model of the grid, with its cooldowns",
    HELD_OUT: "A wider model, which the fit does not see",
}
# A choice is named only if this share of the bootstrap's fits make it.
AGREEMENT = 0.9
# The law is trusted for widths and lengths up to this many times beyond those that it has seen.
REACH = 4
BUDGETS = (0.1, 1, 10)


class Choice(NamedTuple):
    width: int
    loops: int
    once: int
    looped: int
    flops_per_token: float


def _sizes(rows: Sequence[Row]) -> Sizes:
    return Sizes(*(np.array([row[name] for row in rows], float) for name in Sizes._fields))


def report(results: Results, page: Page) -> None:
    losses = results.where(metric="loss").learned()
    grid = [row for row in losses.rows if row["condition"] != HELD_OUT]
    _table(losses, page)
    if why := law.why_no_fit(sizes := _sizes(grid)):
        page.finding(f"The data cannot tell how wide a model should be, or how deep: {why}.")
        return
    values = np.array([row["value"] for row in grid])
    trunks = np.array([f"{row['condition']} {row['seed']}" for row in grid])
    best = law.fit(sizes, values)
    laws = law.bootstrap(best, sizes, values, trunks)
    _law(best, laws, np.abs(best(sizes) / values - 1), page)
    _held_out(best, laws, losses.where(condition=HELD_OUT), grid, page)
    _advice(best, laws, results, grid, page)
    _figure(best, losses, page)


def _table(losses: Results, page: Page) -> None:
    lengths, rows = sorted(losses.distinct("tokens")), []
    for name in losses.distinct("condition"):
        own = losses.where(condition=name)
        cells = (own.where(tokens=tokens).summary() for tokens in lengths)
        rows.append([own.rows[0]["width"], own.rows[0]["loops"], *cells])
    page.heading("Validation loss, in nats")
    page.table(["Width", "Loops", *(f"{n:,} tokens" for n in lengths)], rows, "grid")


def _law(best: Law, laws: list[Law], errors: np.ndarray, page: Page) -> None:
    def cell(name: str) -> str:
        low, high = law.interval([getattr(each, name) for each in laws])
        return f"{getattr(best, name):.2f} ({low:.2f} to {high:.2f})"

    page.heading("The law")
    page.text(
        "loss = E + A (N_once + r^phi N_loop)^-alpha + B D^-beta, for r loops and D tokens. N "
        "counts the blocks' weights outside the loop and inside it. Brackets give 90% intervals "
        f"from a bootstrap. The fit misses the grid by {errors.mean():.1%} on average, and by "
        f"{errors.max():.1%} at most."
    )
    names = {"phi": "phi", "alpha": "alpha", "beta": "beta", "E": "floor"}
    page.table(
        [*names, "Mean error"], [[*map(cell, names.values()), f"{errors.mean():.1%}"]], "law"
    )
    page.finding(
        f"Running a loop r times is worth r^phi times its weights, with phi = {cell('phi')}."
    )


def _held_out(best: Law, laws: list[Law], own: Results, grid: list[Row], page: Page) -> None:
    """The floor is the error of expecting no gain over the grid's best model."""
    rows = []
    for tokens in own.distinct("tokens"):
        runs = own.where(tokens=tokens)
        sizes, loss = _sizes(runs.rows[:1]), np.mean(runs.values())
        [predicted], (low, high) = best(sizes), law.interval([each(sizes) for each in laws])
        nearest = min((row["value"] for row in grid if row["tokens"] == tokens), default=np.nan)
        guess, error = f"{predicted:.3f} ({low:.3f} to {high:.3f})", f"{predicted / loss - 1:+.1%}"
        rows.append([f"{tokens:,}", f"{loss:.3f}", guess, error, f"{nearest / loss - 1:+.1%}"])
    if rows:
        about = f"width {own.rows[0]['width']} with {own.rows[0]['loops']} loops"
        page.heading(f"A run that the fit did not see: {about}")
        header = ["Tokens", "Loss", "Predicted", "Error", "Error of the grid's best loss"]
        page.table(header, rows, "held_out")
        page.finding(f"The law misses the longest run of {about} by {rows[-1][3]}.")


def _choices(results: Results, grid: list[Row]) -> list[Choice]:
    """Widths go up by about a fifth at a time. Only loops that were trained are offered."""
    config, widths = results.config, [row["width"] for row in grid]
    head, vocabulary = config.model.width // config.model.heads, results.where(metric="vocab_size")
    steps = np.geomspace(min(widths), REACH * max(widths), 16)
    shapes = itertools.product(
        sorted({head * max(1, round(width / head)) for width in steps}),
        sorted({row["loops"] for row in grid}),
    )
    size = int(vocabulary.values()[0])
    return [Choice(*shape, *costs(config, *shape, size)) for shape in shapes]


def _advice(best: Law, laws: list[Law], results: Results, grid: list[Row], page: Page) -> None:
    choices, lengths = _choices(results, grid), [row["tokens"] for row in grid]
    _, loops, once, looped, flops = np.array(choices, float).T
    asked = [row["value"] for row in results.where(metric="budget").rows[:1]]
    rows = []
    for budget in asked or [share * max(row["flops"] for row in grid) for share in BUDGETS]:
        sizes = Sizes(once, looped, loops, budget / flops)
        chosen, *others = (choices[each(sizes).argmin()] for each in (best, *laws))
        tokens, votes = (
            budget / chosen.flops_per_token,
            collections.Counter(x.loops for x in others),
        )
        low, high = law.interval([each.width for each in others])
        is_near = min(lengths) / REACH <= tokens <= REACH * max(lengths)
        if not is_near or chosen.width == choices[-1].width:
            rows.append([f"{budget:.2g}", *["cannot tell: too far from the grid"] * 2, "", ""])
            answer = "the data cannot tell, as the best model is too far from the grid"
        else:
            width, depth = f"{chosen.width} ({low:.0f} to {high:.0f})", _loops(votes)
            loss = f"{best(sizes).min():.3f}"
            rows.append([f"{budget:.2g}", width, depth, f"{tokens:,.0f}", loss])
            answer = f"the best width is {width}. Loops: {depth}"
        page.finding(f"For {budget:.2g} FLOPs of training, {answer}.")
    page.heading("For this many FLOPs")
    page.text(
        "This is the model with the least predicted loss for what it costs to train. It takes no "
        "account of the memory that fewer weights save. Set measure.flops to ask of another budget."
    )
    page.table(["Training FLOPs", "Width", "Loops", "Tokens", "Loss"], rows, "advice")


def _loops(votes: collections.Counter) -> str:
    [(loops, count)] = votes.most_common(1)
    if count >= AGREEMENT * votes.total():
        return str(loops)
    shares = (f"{n} in {count / votes.total():.0%}" for n, count in votes.most_common())
    return f"cannot tell: {', '.join(shares)} of the fits"


def _figure(best: Law, losses: Results, page: Page) -> None:
    counts = sorted(losses.distinct("loops"))
    with figures.styled():
        figure, [axes] = figures.panels(1, columns=1, height=3.8)
        entries = {}
        for name in losses.distinct("condition"):
            rows = sorted(losses.where(condition=name).rows, key=lambda row: row["tokens"])
            colour = figures.COLOURS[counts.index(rows[0]["loops"]) % len(figures.COLOURS)]
            flops, values = ([row[key] for row in rows] for key in ("flops", "value"))
            label = counted(rows[0]["loops"], "loop") + ", held out" * (name == HELD_OUT)
            [entries[label]] = axes.plot(
                flops, values, "*" if name == HELD_OUT else "o", ms=4, color=colour
            )
            axes.plot(flops, best(_sizes(rows)), color=colour, linewidth=0.8)
        figures.logarithmic(axes, "x")
        axes.set(xlabel="Training FLOPs", ylabel="Validation loss, in nats")
        figures.legend(figure, entries)
        page.figure("fit", figure, "Points are runs. Each line is the law, for one model.")
