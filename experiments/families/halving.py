"""Can tokens exit so that a model needs half the FLOPs, and loses next to nothing?"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from loopjax import Page, Results
from loopjax.report.claims import Claim, compare

# How far above the full loop's loss a model may be.
MARGIN = 0.01
HALVES = ("half", "half_long", "parcae_half")


class Saver(NamedTuple):
    """One way to save FLOPs. Its rows are those of its metrics, with this prefix."""

    condition: str
    rule: str
    prefix: str = ""


def report_halving(results: Results, page: Page) -> None:
    def of(metric: str, condition: str) -> Results:
        return results.where(metric=metric, condition=condition)

    full = of("loss", "loop")
    halves = [name for name in HALVES[:2] if of("loss", name).rows]
    if not (full.rows and halves):
        return
    half, whole = of("loss", halves[-1]), of("flops", "loop").mean() or math.nan
    limit = dataclasses.replace(
        full, rows=[{**row, "value": (1 + MARGIN) * row["value"]} for row in full.rows]
    )
    rows = []
    for name, rule, prefix in _savers(results):
        loss, share = of(f"{prefix}loss", name), (of(f"{prefix}flops", name).mean() or 0) / whole
        rise = (loss.mean() or math.nan) / (full.mean() or math.nan) - 1
        hard = of(f"{prefix}hard_accuracy", name).summary(".1%")
        verdicts = [compare("", "", loss, bound, expect="lower").verdict for bound in (limit, half)]
        verdicts = ["", ""] if rule == "none" else verdicts
        rows.append([name, rule, f"{share:.0%}", loss.summary(), f"{rise:+.1%}", hard, *verdicts])

    page.heading("Half the FLOPs")
    page.text(
        "Tokens really leave the loop. A readout, its delay and its threshold are chosen on one "
        "half of the held-out rows, and measured on the other. FLOPs are a share of the plain "
        "loop's, and count the readout's own."
    )
    header = ["Condition", "Exit rule", "FLOPs", "Loss", "Rise over loop", "Hard tokens right"]
    page.table([*header, f"Within {MARGIN:.0%}", f"Beats {halves[-1]}"], rows, "exits")


def _savers(results: Results) -> Iterator[Saver]:
    for name in results.where(metric="loss").distinct("condition"):
        own = results.where(condition=name)
        if name in ("loop", *HALVES):
            yield Saver(name, "none")
        elif name.startswith("mor_") and not name.endswith(("_untied", "_flops")):
            yield Saver(name, "its router")
        if exited := own.where(metric="exit_loss").rows:
            rules = [row["readout"] + f" + {row['delay']}" * bool(row["delay"]) for row in exited]
            varies = "By seed: " * (len(set(rules)) > 1)
            yield Saver(name, varies + "; ".join(dict.fromkeys(rules)), "exit_")


def depth_claims(results: Results) -> Iterator[Claim]:
    """Whether the task needs its depth, without which nothing here could tell designs apart."""
    hard, floor = (results.where(metric=name) for name in ("hard_accuracy", "guess_accuracy"))
    for name in HALVES[:2]:
        sides = (hard.where(condition=each) for each in ("loop", name))
        text = f"The plain loop gets more hard tokens right than {name}"
        yield compare(text, "", *sides, floor=floor, style=".1%")
