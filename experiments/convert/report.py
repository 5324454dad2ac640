"""The conversion study's table and figure."""

from collections.abc import Iterator

from loopjax import Page, Results
from loopjax.report import figures
from loopjax.report.claims import Claim, compare

COLUMNS = {
    "LoRA rank": ("rank", ".0f"),
    "Block parameters": ("block_parameters_share", ".1%"),
    "FLOPs": ("flops_per_token_share", ".1%"),
    "Loss before": ("loss_before", ".3f"),
    "Loss after": ("loss", ".3f"),
}
MEANINGS = {
    "original": "The unconverted source model, given the same further training",
    "drop": "A sixth of the layers are dropped",
    "fold_mean": "A third of the layers are averaged in pairs, and the averages run twice",
    "fold_stride": "As fold_mean, but evenly spaced layers are kept in place of averages",
    "fold_lowest": "As fold_mean, but the lower half of those layers is kept",
    "relaxed": "As fold_mean with one more pair of layers, plus a LoRA adapter for each loop",
    "relaxed_more": "As relaxed, but with two more pairs of layers than fold_mean",
    "retrofit": "As drop, and a sixth of the layers run twice, with a learned input adapter",
    "damped": "As drop, and a third of the layers run again, with their update scaled down",
}


def report(results: Results, page: Page) -> None:
    names, train = results.distinct("condition"), results.config.train
    cells = {
        name: [results.where(condition=name, metric=m).summary(s) for m, s in COLUMNS.values()]
        for name in names
    }
    for name, (_, share, _, before, after) in cells.items():
        page.finding(
            f"{name}, with {share} of the blocks' parameters, heals from {before} to {after} nats."
        )
    page.text(
        f"Each model is healed on the same {train.steps:,} batches, and so is the original. Sizes "
        "are shares of the original's. Losses are in nats for each held-out token, where a guess "
        f"has {results.where(metric='guess_loss').summary('.3f')}."
    )
    page.conditions(MEANINGS)
    header, rows = ["Method", *COLUMNS], [[name, *own] for name, own in cells.items()]
    if (hard := results.where(metric="hard_accuracy")).rows:
        header.append("Longest chains right")
        rows = [[*row, hard.where(condition=row[0]).summary(".0%")] for row in rows]
    page.table(header, rows, "methods")
    page.claims(_claims(results))
    with figures.styled():
        figure, [axes] = figures.panels(1, columns=1, height=1.2 + 0.35 * len(names))
        for (metric, label), colour in zip(
            (("loss_before", "before healing"), ("loss", "after")), figures.COLOURS, strict=False
        ):
            losses = results.where(metric=metric).rows
            places = [names.index(row["condition"]) for row in losses]
            axes.plot([row["value"] for row in losses], places, "o", color=colour, label=label)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="held-out loss, in nats", ylim=(len(names) - 0.5, -0.5))
        figures.legend(figure, {str(line.get_label()): line for line in axes.lines})
        page.figure("healing", figure, "A point for each seed. Further left is better.")


def _claims(results: Results) -> Iterator[Claim]:
    """A loop keeps the FLOPs that dropping layers saves, so it must end ahead of that."""
    loss = results.where(metric="loss")
    for name in MEANINGS:
        if name not in ("original", "drop"):
            sides = (loss.where(condition=each) for each in (name, "drop"))
            yield compare(f"{name} heals to a lower loss than drop", "", *sides, expect="lower")
