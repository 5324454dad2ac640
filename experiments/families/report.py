"""The page that compares the looped families. Every statement on it is computed."""

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np

from loopjax import Page, Results
from loopjax.report import figures
from loopjax.report.claims import differences, mean_and_interval, still_learning
from loopjax.report.levelling import steps_to_level
from loopjax_experiments.families.designs import DESIGNS
from loopjax_experiments.families.halving import depth_claims, report_halving

SAME_FLOPS, UNTIED, LONG = "_flops", "_untied", "_long"
# The designs that are still gaining when the others have levelled off.
SLOW = ("drawn", "loopformer", "mor_expert", "mor_token")
MEANINGS = {
    "transformer": "No loop: the block runs once",
    "loop": "The plain loop",
    "drawn": "The plain loop, trained at the random depths of huginn",
    "huginn": "An adapter for the loop's input, a random first state and a random depth",
    "ouro": "Sandwich norms, a norm after each loop, and an exit gate with its objective",
    "loopformer": "Modulation by time and step size, and shortcut training",
    "parcae": "A decaying state, and a depth for each row, with gradients through its last loops",
    "mor_expert": "Before each loop, a router chooses the tokens that go on",
    "mor_token": "One router gives each token its depth",
    "loom": "Two of four experts and a shared one, a router for each loop, and the rest of LOOM",
    **{name + LONG: f"As {name}, trained three times as long" for name in SLOW},
    "half": "The plain loop, trained at half depth",
    "half_long": "As half, trained three times as long",
    "prior": "The plain loop, with the loss of every loop weighted equally",
    "parcae_half": "parcae, trained at half depth",
    "loop_reuse": "loop, with some tokens exiting early in training",
    "ouro_reuse": "ouro, with some tokens exiting early in training",
    "mor_half": "mor_expert, with routers that aim for half the FLOPs",
}


def report(results: Results, page: Page) -> None:
    names = results.where(metric="loss").distinct("condition")
    designs = [name for name in names if name in (*DESIGNS, "own")]

    def of(metric: str, name: str) -> Results:
        return results.where(metric=metric, condition=name)

    page.conditions(MEANINGS)
    if results.where(metric="hard_accuracy").rows:
        page.heading("Does the task need its depth?")
        page.claims(depth_claims(results))
        _by_lookups(results, page)
    if designs:
        ranked = sorted(designs, key=lambda name: of("loss", name).mean() or math.inf)
        listed = ", ".join(f"{name} {of('loss', name).mean() or math.nan:.3f}" for name in ranked)
        page.finding(
            f"Held-out loss at equal parameters after {results.config.train.steps:,} steps: "
            f"{listed}."
        )
        _designs(results, page, _with_longer(designs, names))
        _figure(results, page, designs)
        _twins(results, page, designs)
        _diagnoses(results, page, designs)
    for name in designs:
        seen, causal = (of(metric, name).mean() for metric in ("loss_with_hindsight", "loss"))
        if seen and causal and abs(gap := causal - seen) > 1e-5:
            page.finding(
                f"{name} has a loss of {seen:.3f} if its routers may see later tokens, as in its "
                f"authors' evaluation. Routing causally changes that by {gap:+.3f}."
            )
    report_halving(results, page)


def _with_longer(wanted: list[str], names: list[str]) -> list[str]:
    """Those that were run, each followed by its longer run."""
    return [each for name in wanted for each in (name, name + LONG) if each in names]


def _by_lookups(results: Results, page: Page) -> None:
    accuracy = results.where(metric="accuracy_by_lookups")
    counts, names = sorted(accuracy.distinct("lookups")), accuracy.distinct("condition")
    rows = (
        [name, *(f"{accuracy.where(condition=name, lookups=n).mean() or 0:.0%}" for n in counts)]
        for name in _with_longer([*DESIGNS, "own", "half", "parcae_half"], names)
    )
    page.table(["States right, by lookups", *counts], rows, "lookups")


def _gap(results: Results, name: str, other: str) -> str:
    """The first's loss less the other's, with its 90% interval."""
    sides = [results.where(metric="loss", condition=each) for each in (name, other)]
    return still_learning(*sides) or mean_and_interval(differences(*sides))


def _steps(results: Results, name: str) -> str:
    runs = [run for run in results.runs if run.condition == name and run.curve]
    if not runs or any(run.is_falling for run in runs):
        return "not levelled off"
    steps = [steps_to_level(run.curve) for run in runs]
    return f"{np.mean(steps):,.0f}" + f" ({min(steps):,} to {max(steps):,})" * (len(set(steps)) > 1)


def _designs(results: Results, page: Page, designs: list[str]) -> None:
    def of(metric: str, name: str) -> Results:
        return results.where(metric=metric, condition=name)

    page.heading("Loss and cost")
    page.text(
        "Each design has the feed-forward width at which it matches the plain loop in parameters. "
        "The FLOPs and the cache are those of one token in inference. A routed model's cache "
        "counts only the loops that its tokens take."
    )
    columns = {
        "Loss": lambda name: of("loss", name).summary(),
        "Loss minus loop's": lambda name: "" if name == "loop" else _gap(results, name, "loop"),
        "Hard tokens right": lambda name: of("hard_accuracy", name).summary(".1%"),
        "Steps to level off": lambda name: _steps(results, name),
        "FLOPs": lambda name: f"{(of('flops', name).mean() or math.nan) / 1e3:.0f}k",
        "Cache bytes": lambda name: f"{of('cache_bytes', name).mean() or math.nan:,.0f}",
    }
    if any(of("loss", name + SAME_FLOPS).rows for name in designs):
        title = "Loss at equal training FLOPs"
        columns[title] = lambda name: of("loss", name + SAME_FLOPS * (name != "loop")).summary()
    rows = [[name, *(cell(name) for cell in columns.values())] for name in designs]
    for metric, title in (("guess_loss", "Guessing"), ("least_loss", "The least possible")):
        if floor := results.where(metric=metric).mean():
            rows.append([title, f"{floor:.3f}", *[""] * (len(columns) - 1)])
    page.table(["Design", *columns], rows, "designs")


def _twins(results: Results, page: Page, designs: list[str]) -> None:
    rows = []
    for name in designs:
        own = results.where(condition=name + UNTIED)
        if own.rows:
            loss, hard = (own.where(metric=metric) for metric in ("loss", "hard_accuracy"))
            gap, steps = _gap(results, name + UNTIED, name), _steps(results, name + UNTIED)
            rows.append([name, loss.summary(), gap, hard.summary(".1%"), steps])
    if rows:
        page.heading("Without sharing")
        page.text(
            "A twin has its design's FLOPs, a fixed depth, and separate layers for each loop."
        )
        header = ["Untied twin of", "Loss", "Loss minus the design's", "Hard tokens right"]
        page.table([*header, "Steps to level off"], rows, "twins")


def _figure(results: Results, page: Page, designs: list[str]) -> None:
    by_loop = results.where(metric="loss_by_loop")
    with figures.styled():
        figure, panels = figures.panels(3, columns=3, height=3.6)
        parts = {
            "flops_per_token": _loss_against(results, "flops", "flops_per_token", designs),
            "cache_bytes": _loss_against(results, "cache_bytes", "cache_bytes", designs),
            "loop": _only(by_loop, designs),
        }
        entries: dict[str, Any] = {}
        for axes, (x, part) in zip(panels, parts.items(), strict=True):
            entries |= figures.curves(axes, part, x, percent=False)
            for metric in ("guess_loss", "least_loss"):
                if floor := results.where(metric=metric).mean():
                    axes.axhline(floor, color="#888888", linestyle=":", linewidth=0.8)
                    entries.setdefault("guessing, and the least possible", axes.lines[-1])
        guess = results.where(metric="guess_loss").mean() or math.inf
        low, high = panels[-1].get_ylim()
        top = min(high, 1.5 * guess)
        panels[-1].set_ylim(max(low, 0.95 * min(by_loop.values())), top)
        panels[0].set_ylabel("Held-out loss, in nats")
        figures.legend(figure, entries)
        caption = "Lower and further left is better. On the right, a flat line keeps its answers."
        page.figure("loss", figure, caption)


def _only(part: Results, names: list[str]) -> Results:
    runs = [run for run in part.runs if run.condition in names]
    return dataclasses.replace(
        part, rows=[r for r in part.rows if r["condition"] in names], runs=runs
    )


def _loss_against(results: Results, cost: str, column: str, names: list[str]) -> Results:
    """One point for each design, at the mean cost of its seeds."""
    loss = _only(results.where(metric="loss"), names)
    spent = {n: np.mean(results.where(metric=cost, condition=n).values()) for n in names}
    return dataclasses.replace(loss, rows=[{**r, column: spent[r["condition"]]} for r in loss.rows])


def _diagnoses(results: Results, page: Page, designs: list[str]) -> None:
    deepest = max(results.where(metric="loss_by_loop").distinct("loop"))

    def row(name: str) -> list[str]:
        own = results.where(condition=name)
        fates = Counter(
            n for n in ("converges", "stalls", "drifts") for x in own.where(metric=n).values() if x
        )
        retains = own.where(metric="retains").values()
        return [
            name,
            own.where(metric="mean_arrival").summary(".1f"),
            own.where(metric="loss_by_loop", loop=deepest).summary(".3f"),
            f"{sum(retains):.0f} of {len(retains)}" if retains else "n/a",
            own.where(metric="cost_of_exit_on_arrival").summary("+.0%"),
            ", ".join(f"{fate} in {count}" for fate, count in fates.items()) or "n/a",
        ]

    page.heading("Diagnoses")
    page.text(
        "A prediction arrives at the last loop that changes it. A model retains if more loops lose "
        "at most a tenth of its right answers. A router has weights only for its trained loops. "
        "drawn, huginn and parcae train at depths above the others'."
    )
    header = ["Design", "Arrives at loop", f"Loss at {deepest} loops", "Seeds that retain"]
    looped = (name for name in designs if results.where(condition=name, metric="mean_arrival").rows)
    page.table([*header, "Loss if exited on arrival", "The state"], map(row, looped), "diagnoses")
