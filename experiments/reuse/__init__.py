"""Reuse-aware training beside ordinary training, on Mealy machines and on text."""

import functools
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax.config.overrides import override
from loopjax.report.results import Row
from loopjax_configs import mealy
from loopjax_experiments.mealy import LITTLE_DECAY
from loopjax_experiments.reuse import machines, text
from loopjax_experiments.reuse.report import report

FROZEN = {"reuse.share": 1.0, "reuse.sequences": 0.75, "reuse.kind": "freeze"}
ON_MACHINES: dict[str, dict] = {
    "ordinary": {},
    "arrival": FROZEN | {"reuse.at": "arrival"},
    "confidence": FROZEN | {"reuse.at": "confidence"},
    "random": FROZEN | {"reuse.share": 0.25},
}
ON_TEXT: dict[str, Condition] = {
    "ordinary": {},
    "half": lambda config: {"model.loops": config.model.loops // 2},
    "random": {"reuse.share": 0.5, "reuse.min_loops": 2},
    "near_half": lambda config: {
        "reuse.share": 1.0,
        "reuse.min_loops": config.model.loops // 2 - 1,
        "reuse.max_loops": config.model.loops // 2 + 1,
    },
    "confidence": {"reuse.share": 1.0, "reuse.at": "confidence", "reuse.min_loops": 2},
    "gate": {
        "objective.kind": "gate",
        "model.gate": "linear",
        "reuse.share": 0.25,
        "reuse.min_loops": 2,
    },
}

OPTIONS = {
    "delays": (0, 1),
    "readouts": ("gate", "top1", "kl", "hidden_l2"),
    "flops_share": 0.5,
    "confidence": 0.9,
    "learned_accuracy": 0.9,
}

# Seeds, the size of `mealy` with its steps, and the conditions.
SIZES: dict[str, tuple[int, str, int, tuple[str, ...]]] = {
    "smoke": (1, "smoke", 80, ("mealy_arrival", "lm_random")),
    "demo": (1, "demo", 3000, ("mealy_ordinary", "mealy_confidence", "lm_ordinary", "lm_random")),
    "small": (3, "demo", 3000, ()),
    "paper": (3, "paper", 132_000, ()),
}


def _on_machines(size: str, changes: dict[str, Any], config: ConfigDict) -> dict[str, Any]:
    """The Mealy recipe in place of the language model's. Only the mesh stays the study's."""
    recipe = override(mealy.get_config(size), {"task.supervise": "all", **changes})
    if not recipe.task.pass_accuracy:  # Its stages pass by the clock.
        del recipe.task.probe
    if recipe.reuse.share:  # stops from the first step hold up the curriculum
        recipe.reuse.start_step = recipe.train.steps // 3
    return {name: value for name, value in recipe.items() if name not in ("seed", "mesh")}


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    return (text if run.config.task.kind == "text" else machines).measure(model, run)


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, recipe, steps, chosen = pick_variant(SIZES, size)
    shared = {"train.steps": steps, **LITTLE_DECAY}
    conditions: dict[str, Condition] = {
        f"mealy_{name}": functools.partial(_on_machines, recipe, shared | changes)
        for name, changes in ON_MACHINES.items()
    }
    return loopjax.Study(
        title=f"States that are safe to stop (reuse:{size})",
        config=f"reuse:{size}",
        conditions=conditions | {f"lm_{name}": changes for name, changes in ON_TEXT.items()},
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | ({"readouts": ("top1",)} if size == "smoke" else {}),
        measure=measure,
        report=report,
        check=text.check,
    )
