"""The elastic study's page. Every statement on it is computed from the results."""

import dataclasses
import itertools

import numpy as np

from loopjax.report import figures
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax.studies.benchmarks import NOT_RUN
from loopjax.training.objectives.shortcut import Shortcut
from loopjax_experiments.elastic.measure import GEOMETRY, headline_budgets
from loopjax_experiments.elastic.schedules import from_label, front_loading, sequential_chance

# Pile perplexity at 24, 12 and 6 block passes, from a third party's notes on the paper.
PUBLISHED = {
    "loopformer": "10.28 / 11.12 / 14.30",
    "base": "9.49 / 9.98 / 11.13",
    "base_loop": "10.91 / - / -",
    "tmlt": "10.38 / - / -",
    "early_exit": "11.60 / 11.66 / 12.61",
    "tmlt_early_exit_consistency": "- / 12.18 / 15.79",
}
UNSHARED = ("base", "base_half", "base_quarter")
FULL_DEPTH_ONLY = ("base_loop", "tmlt")


def report(results: Results, page: Page) -> None:
    results = _with_one_base(results)
    page.text(
        "All models train on the same batches for as many steps. A block pass is one block applied "
        "once. LoopFormer takes equal steps at each budget, the other looped models stop early, "
        "and base is a separate unshared model for each budget. Cells give the mean of the seeds "
        "and their range."
    )
    page.heading("Perplexity by budget")
    _findings(results, page)
    _perplexity(results, page)
    page.heading("Benchmarks")
    _benchmarks(results, page)
    if results.where(metric="schedule_loss").learned().rows:
        page.heading("Schedules")
        _coarse_first(results, page)
        _ranked(results.where(metric="schedule_loss").learned(), page)
    if results.where(metric="cka").learned().rows:
        page.heading("Geometry across loops")
        _geometry(results, page)


def _with_one_base(results: Results) -> Results:
    """The unshared models that learned make one curve. Any others are named at the page's top."""
    bases = [
        {**r, "condition": "base"} for r in results.learned().rows if r["condition"] in UNSHARED
    ]
    rows = [r for r in results.rows if r["condition"] not in UNSHARED] + bases
    runs = [r._replace(condition="base") if r.condition in UNSHARED else r for r in results.runs]
    return dataclasses.replace(results, rows=rows, runs=runs)


def _passes(results: Results) -> list[int]:
    model = results.config.model
    looped = (model.groups * model.blocks * budget for budget in headline_budgets(model.loops))
    return [model.prelude + passes + model.coda for passes in looped]


def _findings(results: Results, page: Page) -> None:
    own = results.where(condition="loopformer", metric="loss").learned()
    if not (seeds := own.distinct("seed")):
        return
    curves = (own.where(seed=seed).values() for seed in seeds)
    falling = sum(all(b < a for a, b in itertools.pairwise(curve)) for curve in curves)
    page.finding(
        f"LoopFormer's validation loss falls with every added loop in {falling} of {len(seeds)} "
        "seed(s)."
    )
    for passes in _passes(results):
        at = results.where(metric="perplexity", block_passes=passes).learned()
        means = {name: at.where(condition=name).mean() or 0 for name in at.distinct("condition")}
        looped = sorted((name for name in means if name != "base"), key=means.__getitem__)
        shown = dict.fromkeys(n for n in ("loopformer", "base_loop", "base") if n in means)
        page.finding(
            f"Perplexity at {passes} block passes: "
            + ", ".join(f"{name} {means[name]:.2f}" for name in shown)
            + f". The best looped model is {looped[0]}, at {means[looped[0]]:.2f}."
        )


def _by_budget(results: Results, condition: str, style: str) -> list[str]:
    own = results.where(condition=condition)
    return [own.where(block_passes=passes).summary(style) for passes in _passes(results)]


def _perplexity(results: Results, page: Page) -> None:
    perplexity, bits = (results.where(metric=name) for name in ("perplexity", "bits_per_byte"))
    names, columns = perplexity.distinct("condition"), [f"{n} passes" for n in _passes(results)]
    page.table(
        ["perplexity", *columns, "published, at 24 / 12 / 6"],
        ([n, *_by_budget(perplexity, n, ".2f"), PUBLISHED.get(n, "")] for n in names),
    )
    page.text(
        "The published figures are for the Pile, GPT-2's tokens and width 2048. Unless this study "
        "ran at that size, only their order can be compared."
    )
    page.table(["bits per byte", *columns], ([n, *_by_budget(bits, n, ".3f")] for n in names))
    trained = [r for r in perplexity.rows if r["condition"] not in FULL_DEPTH_ONLY]
    page.curves(
        "perplexity",
        {
            "Validation perplexity": perplexity,
            "Without those trained at full depth alone": dataclasses.replace(results, rows=trained),
        },
        "block_passes",
        caption="Bands span the seeds.",
    )


def _benchmarks(results: Results, page: Page) -> None:
    if not results.distinct("task"):
        page.finding(f"Benchmark accuracy: {NOT_RUN}.")
        page.text(
            f"Accuracy: {NOT_RUN}. Add --config.measure.tasks=NAME=PATH,... to this command to "
            "score the trained models."
        )
    for task in results.distinct("task"):
        has_accuracy = results.where(task=task, metric="benchmark/acc").rows
        metric, style = ("acc", ".1%") if has_accuracy else ("bits_per_byte", ".3f")
        own = results.where(task=task, metric=f"benchmark/{metric}")
        title = f"{task}: {metric}, {own.distinct('items')[0]:,} items"
        page.table(
            [title, *(f"{n} passes" for n in _passes(results))],
            ([name, *_by_budget(own, name, style)] for name in own.distinct("condition")),
        )


def _coarse_first(results: Results, page: Page) -> None:
    page.text(
        "Steps are in units of the trained step. Each schedule whose steps shrink is paired with "
        "its reverse, and the gain is how much lower its loss is, in nats. The sequential sampler "
        "draws large early steps more often. The uniform sampler draws a schedule as often as its "
        "reverse, so a gain that survives it does not come from the sampler."
    )
    gains, wins = (results.where(metric=f"coarse_first_{name}") for name in ("gain", "wins"))
    usual = results.config.objective.get("sampler", Shortcut.sampler)
    samplers, rows = {"loopformer": usual, "loopformer_uniform": "uniform"}, []
    for budget, name in itertools.product(gains.distinct("loop"), gains.distinct("condition")):
        gain, won = (part.where(condition=name, loop=budget) for part in (gains, wins))
        rows.append([name, budget, gain.summary("+.4f"), won.summary(".0%")])
        if name in samplers:
            page.finding(
                f"At {budget} loops under the {samplers[name]} sampler, coarse-first gains "
                f"{gain.summary('+.4f')} nats on fine-first."
            )
    page.table(["condition", "loops", "coarse-first gain", "pairs that it wins"], rows)


def _ranked(losses: Results, page: Page) -> None:
    names, budgets, tables = losses.distinct("condition"), losses.distinct("loop"), []
    with figures.styled():
        figure, all_axes = figures.panels(len(budgets), columns=2, height=3.4)
        for axes, budget in zip(all_axes, budgets, strict=True):
            part = losses.where(loop=budget)
            labels = part.distinct("schedule")
            means = np.array(
                [[part.where(condition=n, schedule=s).mean() for s in labels] for n in names]
            )
            xs = [front_loading(from_label(text)) for text in labels]
            for name, row, colour in zip(names, means, itertools.cycle(figures.COLOURS[::2])):
                axes.plot(xs, row - row.min(), ".", color=colour, label=name)
            axes.margins(y=0.1)
            figures.mark(axes, 0.5, "equal steps")
            axes.set(
                title=f"{budget} loops",
                xlabel="mean time at the end of a step: fine-first to coarse-first",
                ylabel="loss above the best schedule's",
            )
            ranks = 1 + means.argsort(1).argsort(1)
            rows = [
                [
                    labels[i],
                    f"{sequential_chance(from_label(labels[i])):.1%}",
                    *(
                        f"{mean:.4f} (rank {r})"
                        for mean, r in zip(means[:, i], ranks[:, i], strict=True)
                    ),
                ]
                for i in means[0].argsort()
            ]
            tables.append(([f"{budget} loops", "share of sequential draws", *names], rows))
        all_axes[0].legend()
        page.figure("schedules", figure, "Every schedule, at the mean of the seeds.")
    for table in tables:
        page.table(*table)


def _geometry(results: Results, page: Page) -> None:
    titles = {"curvature": "Curvature (radians)", "entropy": "Entropy (nats)"}
    panels = {titles.get(n, n.capitalize()): results.where(metric=n) for n in GEOMETRY}
    caption = (
        "Of each sequence's token states after each loop of a full run, before the final norm."
    )
    page.curves("geometry", panels, "loop", caption=caption)
    alignment = results.where(metric="cka").learned()
    names, last = alignment.distinct("condition"), max(alignment.distinct("loop"))
    with figures.styled():
        figure, all_axes = figures.panels(len(names), columns=4, height=2.4)
        for axes, name in zip(all_axes, names, strict=True):
            image = figures.heat_map(axes, alignment.where(condition=name), "loop", "other_loop")
            image.set_clim(np.nanmin([*alignment.values(), 0.9]), 1)
            axes.set(title=name, ylabel="Loop")
        figure.colorbar(image, ax=all_axes, label="CKA", aspect=30)
        page.figure("cka", figure, "Near 1 throughout means that the loops change little.")
    page.table(
        ["CKA with the last loop", *(f"loop {n}" for n in dict.fromkeys((1, last // 2)))],
        (
            [name]
            + [
                alignment.where(condition=name, loop=n, other_loop=last).summary()
                for n in dict.fromkeys((1, last // 2))
            ]
            for name in names
        ),
    )
