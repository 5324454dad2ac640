"""Does the best learning rate carry across widths and loops, with the rules or without?"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax.report import figures
from loopjax.report.results import Row
from loopjax_experiments.scaling.grid import shaped

KINDS = ("adamw", "muon")
NO_RULES = {"model.residual_scaling": None, "optimizer.base_width": None}
MEANINGS = {r"(adamw|muon)_(rules|plain)_x\d+_loops\d+": "An optimizer, a width and a depth"}
# Multiples of the config's width, numbers of loops, the optimizers, and changes to `scaling`.
SIZES: dict[str, tuple[tuple[int, ...], tuple[int, ...], tuple[str, ...], dict]] = {
    "smoke": ((1,), (1, 2), KINDS[:1], {"train.steps": 2}),
    "demo": ((1, 4), (2,), KINDS[:1], {"train.steps": 300}),
    "small": ((1, 4), (2, 16), KINDS, {"train.steps": 400}),
    "paper": ((1, 2, 4), (2, 4, 8, 16), KINDS, {"train.steps": 4000}),
}
RATE_FACTORS = (0.5, 1.0, 2.0)


def _model(
    kind: str, has_rules: bool, times: int, loops: int, config: ConfigDict
) -> dict[str, Any]:
    keys = shaped(times * config.model.width, loops, config) | {"optimizer.kind": kind}
    return keys if has_rules else keys | NO_RULES


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    about = {"width": model.config.width, "loops": model.loops}
    yield {"metric": "loss", "value": loopjax.read_metrics(run.folder)[-1]["valid/loss"], **about}


def best_rate(search: loopjax.Results) -> float:
    """The lowest point of a parabola through the best rate and its neighbours, on a log scale."""
    rates, losses = np.transpose(sorted((row["rate"], row["value"]) for row in search.rows))
    best = int(np.argmin(np.nan_to_num(losses, nan=np.inf)))
    near = slice(best - 1, best + 2)
    if not 0 < best < len(rates) - 1 or np.isnan(losses[near]).any():
        return float(rates[best])
    square, linear, _ = np.polyfit(np.log(rates[near]), losses[near], 2)
    return math.exp(-linear / (2 * square))


def report(results: loopjax.Results, page: loopjax.Page) -> None:
    search, trained = results.where(metric="search_loss"), results.where(metric="loss")
    shapes = {row["condition"]: (row["width"], row["loops"]) for row in trained.rows}
    width, loops = min(shapes.values(), default=(0, 0))
    recipes = dict.fromkeys(name.partition("_x")[0] for name in shapes)
    sweeps = {}
    for recipe in recipes:
        own = {name: shape for name, shape in shapes.items() if name.startswith(f"{recipe}_")}
        sweeps[recipe, "width"] = {name: w for name, (w, n) in own.items() if n == loops}
        sweeps[recipe, "loops"] = {name: n for name, (w, n) in own.items() if w == width}
    sweeps = {key: own for key, own in sweeps.items() if len(own) > 1}

    rows = []
    for (recipe, varied), own in sweeps.items():
        best = {size: best_rate(search.where(condition=name)) for name, size in own.items()}
        spread = max(best.values()) / min(best.values())
        losses = ", ".join(
            f"{trained.where(condition=name).mean() or math.nan:.3f}" for name in own
        )
        rates = ", ".join(f"{size}: {rate:.2g}" for size, rate in best.items())
        rows.append([recipe, varied, rates, f"{spread:.1f}x", losses])
        page.finding(f"{recipe}: across {varied}, the best rate moves by {spread:.1f}x.")
    header = ["Recipe", "Varied", "Best learning rate at each size", "Ratio", "Best losses"]
    page.table(header, rows, "best")
    if sweeps:
        _figure(sweeps, search, page)


def _figure(sweeps: dict, search: loopjax.Results, page: loopjax.Page) -> None:
    with figures.styled():
        figure, all_axes = figures.panels(len(sweeps), columns=4, height=2.8)
        for axes, ((recipe, varied), own) in zip(all_axes, sweeps.items(), strict=True):
            for (name, size), colour in zip(own.items(), figures.COLOURS, strict=False):
                part = search.where(condition=name)
                points = np.transpose(sorted((row["rate"], row["value"]) for row in part.rows))
                axes.plot(*points, ".-", color=colour, label=f"{varied} {size}")
                axes.axvline(best_rate(part), color=colour, linewidth=0.6, linestyle=":")
            figures.logarithmic(axes, "x")
            axes.set(title=recipe, xlabel="Learning rate")
            axes.legend(fontsize=7)
        page.figure(
            "rates", figure, "Validation loss. Where the dotted lines meet, the rate carries."
        )


def get_study(size: str = "demo") -> loopjax.Study:
    widths, depths, kinds, changes = pick_variant(SIZES, size)
    shapes = dict.fromkeys([*((x, depths[0]) for x in widths), *((1, n) for n in depths)])
    conditions: dict[str, Condition] = {
        f"{kind}_{'rules' if has_rules else 'plain'}_x{times}_loops{loops}": functools.partial(
            _model, kind, has_rules, times, loops
        )
        for kind, has_rules, (times, loops) in itertools.product(kinds, (True, False), shapes)
    }
    steps = changes["train.steps"]
    brief = {"train.checkpoint_every": steps, "train.validate_every": steps}
    return loopjax.Study(
        title=f"Does the best rate carry? (transfer:{size})",
        config=loopjax.load_config(
            f"scaling:{'demo' if size == 'small' else size}", changes | brief
        ),
        conditions=conditions,
        measure=measure,
        report=report,
        rate_factors=RATE_FACTORS[1:] if size == "smoke" else RATE_FACTORS,
    )
