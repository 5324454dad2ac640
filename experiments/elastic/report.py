"""The elastic study's page. Every statement on it is computed from the results."""

import dataclasses
import itertools

import numpy as np

from loopjax.families.loopformer.objective import Shortcut
from loopjax.report import figures
from loopjax.report.claims import NOT_RUN
from loopjax.report.page import Page
from loopjax.report.results import Results, RunStatus
from loopjax_experiments.common.tasks import results_on
from loopjax_experiments.elastic.claims import LOOKUPS, PAIRS, TMLT, claims, paired_gaps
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
# The mean of its ten benchmarks, from the same kind of source.
PUBLISHED_ACCURACY = {
    "loopformer": "44.8% / 43.7%",
    "base": "45.3% / 44.9%",
    "base_loop": "42.9% / -",
    "tmlt": "44.7% / -",
}
MEANINGS = {
    "loopformer": "Each loop is given its time and step size. Some passes use fewer loops",
    "loopformer_uniform": "As loopformer, with all schedules of a length drawn equally often",
    "base": "A plain transformer whose blocks share no weights",
    "base_loop": "A plain loop, trained only at full depth",
    "tmlt": "As base_loop, but each loop is given its index",
    "early_exit": "As base_loop, plus a loss on an earlier loop's prediction",
    "early_exit_consistency": "As early_exit, plus a loss that matches the early and last states",
    "tmlt_early_exit": "As tmlt, plus a loss on an earlier loop's prediction",
    "tmlt_early_exit_consistency": "As early_exit_consistency, with each loop given its index",
    "loopformer_logits": "As loopformer, with consistency between logits, as in the paper's text",
    "loopformer_zero": "As loopformer, with modulation that starts at zero, as in the paper's text",
    "loopformer_one_shortcut": "As loopformer, with one shortcut for a whole batch",
    "loopformer_whole_units": "As loopformer, with times that count loops and not fractions of 1",
    "tmlt_fractions": "TMLT's early-exit form, with its index as a fraction of 1",
    "loopformer_weight_1": "As loopformer, with the shortcut's loss weighted 1 and not 0.1",
    "tmlt_weight_1": "TMLT's early-exit form, with the exit's loss weighted 1 and not 0.1",
    "loopformer_fast_modulation": "As loopformer, with the modulation at the blocks' rate",
    "loopformer_3_blocks": "As loopformer, with three blocks",
    "tmlt_3_blocks": "TMLT's early-exit form, with three blocks",
}
UNSHARED = ("base", "base_half", "base_quarter")
FULL_DEPTH_ONLY = ("base_loop", "tmlt")


def report(results: Results, page: Page) -> None:
    text, lookups = (_with_one_base(results_on(results, task, [LOOKUPS])) for task in ("", LOOKUPS))
    page.text(
        "Can one model serve every budget? A budget counts block passes, each of which is one "
        "block applied once. On a small budget, LoopFormer takes fewer and larger steps, and the "
        "other looped models stop early. On each task, all train on the same batches."
    )
    ran = [*text.distinct("condition"), *lookups.distinct("condition")]
    page.conditions(MEANINGS, dict.fromkeys(ran))
    page.heading("The paper's claims for LoopFormer")
    page.claims(claims(text, lookups))
    if text.where(metric="loss").rows:
        _on_a_task(text, page, "Text", prefix="")
        page.heading("Benchmarks")
        _benchmarks(text, page)
    if lookups.where(metric="loss").rows:
        _on_a_task(lookups, page, "Lookups", prefix=f"{LOOKUPS}_")


def _on_a_task(results: Results, page: Page, title: str, prefix: str) -> None:
    """`prefix` keeps the names of the two tasks' tables and figures apart."""
    page.heading(f"{title}: perplexity by budget")
    _findings(results, page, title)
    _perplexity(results, page, prefix)
    _variants(results, page, prefix)
    if results.where(metric="schedule_loss").learned().rows:
        page.heading(f"{title}: schedules")
        _coarse_first(results, page, title, prefix)
        _ranked(_without_variants(results.where(metric="schedule_loss").learned()), page, prefix)
    if results.where(metric="cka").learned().rows:
        page.heading(f"{title}: geometry across loops")
        _geometry(_without_variants(results), page, prefix)


def _with_one_base(results: Results) -> Results:
    """The unshared models that learned make one curve. Any others are named at the page's top."""
    bases = [
        {**r, "condition": "base"} for r in results.learned().rows if r["condition"] in UNSHARED
    ]
    rows = [r for r in results.rows if r["condition"] not in UNSHARED] + bases
    runs = [r._replace(condition="base") if r.condition in UNSHARED else r for r in results.runs]
    return dataclasses.replace(results, rows=rows, runs=runs)


def _without_variants(results: Results) -> Results:
    """They have their own table, and would crowd the figures."""
    variants = {name for pair in PAIRS for name in pair} - {"loopformer", TMLT}
    rows = [row for row in results.rows if row["condition"] not in variants]
    runs = [run for run in results.runs if run.condition not in variants]
    return dataclasses.replace(results, rows=rows, runs=runs) if rows else results


def _passes(results: Results) -> list[int]:
    model = results.config.model
    looped = (model.groups * model.blocks * budget for budget in headline_budgets(model.loops))
    return [model.prelude + passes + model.coda for passes in looped]


def _findings(results: Results, page: Page, title: str) -> None:
    own = results.where(condition="loopformer", metric="loss").learned()
    if not (seeds := own.distinct("seed")):
        return
    curves = (own.where(seed=seed).values() for seed in seeds)
    falling = sum(all(b < a for a, b in itertools.pairwise(curve)) for curve in curves)
    page.finding(
        f"{title}: LoopFormer's validation loss falls with every added loop in {falling} of "
        f"{len(seeds)} seeds."
    )
    for passes in _passes(results):
        at = results.where(metric="perplexity", block_passes=passes).learned()
        means = {name: at.where(condition=name).mean() or 0 for name in at.distinct("condition")}
        rivals = sorted((n for n in means if not n.startswith("loopformer")), key=means.__getitem__)
        shown = ["loopformer", *[name for name in rivals if name != "base"][:1], "base"]
        page.finding(
            f"{title}: perplexity at {passes} block passes, with the best looped rival: "
            + ", ".join(f"{name} {means[name]:.2f}" for name in shown if name in means)
            + "."
        )


def _by_budget(results: Results, condition: str, style: str) -> list[str]:
    own = results.where(condition=condition)
    if condition == "base":
        return [own.where(block_passes=passes).summary(style) for passes in _passes(results)]
    return [own.where(loop=budget).summary(style) for budget in _budgets(results)]


def _budgets(results: Results) -> list[int]:
    return headline_budgets(results.config.model.loops)


def _floor(results: Results, metric: str, style: str) -> list[list[str]]:
    """A table's last row, unless the runs were measured without it."""
    floor = results.where(metric=metric).mean()
    return [] if floor is None else [["floor", *[format(floor, style)] * len(_budgets(results))]]


def _perplexity(results: Results, page: Page, prefix: str) -> None:
    perplexity, bits = (results.where(metric=name) for name in ("perplexity", "bits_per_byte"))
    names, columns = perplexity.distinct("condition"), [f"{n} loops" for n in _budgets(results)]
    ours = [[name, *_by_budget(perplexity, name, ".2f")] for name in names]
    ours += _floor(results, "guess_perplexity", ".2f")
    if not bits.rows:
        page.table(["perplexity", *columns], ours, f"{prefix}perplexity")
        hard = results.where(metric="hard_accuracy")
        ours = [[name, *_by_budget(hard, name, ".0%")] for name in names]
        page.table(["hard tokens right", *columns], ours, f"{prefix}hard")
    else:
        header = ["perplexity", *columns, "published, at 24 / 12 / 6"]
        page.table(header, ([*row, PUBLISHED.get(row[0], "")] for row in ours), "perplexity")
        page.text(
            "The published figures are for the Pile, GPT-2's tokens and width 2048. Unless this "
            "study ran at that size, only their order can be compared. The floor is a guess from "
            "the tokens' frequencies alone."
        )
        ours = [[name, *_by_budget(bits, name, ".3f")] for name in names]
        ours += _floor(results, "guess_bits_per_byte", ".3f")
        page.table(["bits per byte", *columns], ours)
    perplexity = _without_variants(perplexity)
    trained = [r for r in perplexity.rows if r["condition"] not in FULL_DEPTH_ONLY]
    page.curves(
        f"{prefix}perplexity",
        {
            "Validation perplexity": perplexity,
            "Without those trained at full depth alone": dataclasses.replace(
                perplexity, rows=trained
            ),
        },
        "block_passes",
        caption="Perplexity at each budget. A line that stays low to the left loses little when "
        "it is given fewer loops.",
    )


def _variants(results: Results, page: Page, prefix: str) -> None:
    if rows := list(paired_gaps(results.where(metric="perplexity"), _budgets(results))):
        page.text("Differences at each seed: their mean, and with several seeds its 90% interval.")
        header = ["perplexity of", "less that of", *(f"{n} loops" for n in _budgets(results))]
        page.table(header, rows, f"{prefix}variants")


def _benchmarks(results: Results, page: Page) -> None:
    if not results.distinct("task"):
        page.finding(f"Benchmark accuracy: {NOT_RUN}.")
        page.text(
            f"Accuracy: {NOT_RUN}. Add --config.measure.tasks=NAME=PATH,... to this command to "
            "score the trained models."
        )
    columns = [f"{n} loops" for n in _budgets(results)]
    if (means := results.where(metric="mean_accuracy")).rows:
        rows = [[name, *_by_budget(means, name, ".1%")] for name in means.distinct("condition")]
        page.table(
            ["mean accuracy", *columns, "published, at 24 / 12"],
            (
                [*row, PUBLISHED_ACCURACY.get(row[0], "")]
                for row in rows + _floor(results, "mean_guess", ".1%")
            ),
        )
    for task in results.distinct("task"):
        has_accuracy = results.where(task=task, metric="benchmark/acc").rows
        metric, style = ("acc", ".1%") if has_accuracy else ("bits_per_byte", ".3f")
        own = results.where(task=task, metric=f"benchmark/{metric}")
        title = f"{task}: {metric}, {own.distinct('items')[0]:,} items"
        rows = [[name, *_by_budget(own, name, style)] for name in own.distinct("condition")]
        floor = _floor(results.where(task=task), "benchmark/guess", style)
        page.table([title, *columns], rows + floor)


def _coarse_first(results: Results, page: Page, title: str, prefix: str) -> None:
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
                f"{title}: at {budget} loops under the {samplers[name]} sampler, taking the large "
                f"steps first and not last gains {gain.summary('+.4f')} nats."
            )
    header = ["condition", "loops", "coarse-first gain", "pairs that it wins"]
    page.table(header, rows, f"{prefix}schedules")


def _ranked(losses: Results, page: Page, prefix: str) -> None:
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
        page.figure(
            f"{prefix}schedules",
            figure,
            "The loss under every schedule, as the mean of the seeds. Lower is better.",
        )
    for table in tables:
        page.table(*table)


def _with_noise(results: Results) -> Results:
    """Gaussian noise, measured as each model was, as one more condition."""
    noise = {
        (r["metric"], r["loop"], r.get("other_loop")): {
            **r,
            "condition": "noise",
            "seed": 0,
            "metric": r["metric"].removeprefix("noise/"),
        }
        for r in results.rows
        if r["metric"].startswith("noise/")
    }
    rows, runs = (
        [*results.rows, *noise.values()],
        [*results.runs, RunStatus("noise", 0, "finished")],
    )
    return dataclasses.replace(results, rows=rows, runs=runs)


def _geometry(results: Results, page: Page, prefix: str) -> None:
    beside, last = _with_noise(results), results.config.model.loops
    titles = {"curvature": "Curvature along the text", "loop_curvature": "Curvature across loops"}
    measures = {titles.get(n, n.capitalize()): n for n in (*GEOMETRY, "loop_curvature")}
    panels = {title: beside.where(metric=name) for title, name in measures.items()}
    caption = (
        "The states after each loop of a full run, before the final norm. A line near that of "
        "noise shows no structure, and a flat one shows that the loops change little."
    )
    page.curves(f"{prefix}geometry", panels, "loop", caption=caption)
    panels["CKA with the last loop"] = beside.where(metric="cka", other_loop=last)
    page.table(
        [f"at loop {last // 2}", *panels],
        (
            [name, *(p.where(condition=name, loop=last // 2).summary() for p in panels.values())]
            for name in beside.where(metric="cka").distinct("condition")
        ),
        f"{prefix}geometry",
    )
    alignment = results.where(metric="cka").learned()
    names = alignment.distinct("condition")
    with figures.styled():
        figure, all_axes = figures.panels(len(names), columns=4, height=2.4)
        for axes, name in zip(all_axes, names, strict=True):
            image = figures.heat_map(axes, alignment.where(condition=name), "loop", "other_loop")
            image.set_clim(np.nanmin([*alignment.values(), 0.9]), 1)
            axes.set(title=name, ylabel="Loop")
        figure.colorbar(image, ax=all_axes, label="CKA", aspect=30)
        caption = "Near 1 throughout means that the loops change little."
        page.figure(f"{prefix}cka", figure, caption)
