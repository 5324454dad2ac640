"""Recursive reasoners on Sudoku: does recursion solve what one pass cannot, and does it last?"""

from typing import Any

from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, override, pick_variant
from loopjax_configs.hrm import hierarchical
from loopjax_experiments.puzzles import wide
from loopjax_experiments.puzzles.measure import check, measure
from loopjax_experiments.puzzles.report import report


def unshared(config: ConfigDict) -> dict[str, Any]:
    """A block for each pass of one segment, which is what a training step runs."""
    return loopjax.same_flops(override(config, {"model.loops": 1}))


CONDITIONS: dict[str, Condition] = {
    "trm": {},
    "hrm": hierarchical,
    "one_pass": loopjax.same_parameters,
    "unshared": unshared,
    "no_deep_supervision": {"objective.segments": 1},
}
OPTIONS = {"puzzles": 256, "graded_puzzles": 64, "graded_clues": 28, "delays": (0, 1, 2)}

# Seeds, conditions, the size of `trm`, changes to it, and changes to OPTIONS.
SIZES: dict[str, tuple[int, tuple[str, ...], str, dict, dict]] = {
    "smoke": (1, ("trm", "one_pass"), "smoke", {}, {"puzzles": 8, "delays": (0,)}),
    "demo": (1, ("trm", "one_pass"), "demo", {}, {}),
    "small": (3, ("trm", "one_pass", "unshared"), "demo", {}, {}),
    "paper": (3, (), "paper", {}, {"puzzles": 2048, "graded_puzzles": 1024}),
    "wide": (3, ("trm",), "demo", {}, {}),
}


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, model, changes, options = pick_variant(SIZES, size)
    config = loopjax.load_config(f"trm:{model}", changes)
    if size == "wide":  # It asks another question of the same model.
        return wide.study_of(config, seeds)
    return loopjax.Study(
        title=f"Recursive reasoners (puzzles:{size})",
        config=config,
        conditions=CONDITIONS,
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | options,
        measure=measure,
        report=report,
        check=check,
    )
