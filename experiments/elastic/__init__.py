"""LoopFormer (arXiv 2602.11451) at every budget, beside its baselines."""

from typing import Any

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax_configs.loopformer import RELATIVES
from loopjax_experiments.common import benchmarks
from loopjax_experiments.elastic.measure import check, measure
from loopjax_experiments.elastic.report import report

TMLT: Any = RELATIVES["tmlt_early_exit_consistency"]

# Each tests one reason why TMLT's early-exit form might win at low budgets.
SUSPECTS: dict[str, Condition] = {
    "loopformer_one_shortcut": {"objective.group_rows": 0},
    # Times of 0 to 1 barely turn sinusoids that a loop's index turns by whole radians.
    "loopformer_whole_units": lambda config: {"model.modulation_scale": float(config.model.loops)},
    "tmlt_fractions": lambda config: TMLT | {"model.modulation_scale": 1 / config.model.loops},
    "loopformer_3_blocks": {"model.blocks": 3},
    "tmlt_3_blocks": TMLT | {"model.blocks": 3},
}
CONDITIONS: dict[str, Condition] = {
    "loopformer": {},
    "loopformer_uniform": {"objective.sampler": "uniform"},
    **RELATIVES,
    # Where the paper's text and its authors' code differ, these follow the text.
    "loopformer_logits": {"objective.consistency": "logits"},
    "loopformer_zero": {"model.modulation_init": "zero"},
    **SUSPECTS,
}
VARIANTS = ("loopformer_logits", "loopformer_zero", *SUSPECTS)
USUAL = tuple(name for name in CONDITIONS if name not in ("tmlt_early_exit", *VARIANTS))

OPTIONS = {"budgets": (), "schedule_tokens": 2**15, "geometry_tokens": 2**12, **benchmarks.OPTIONS}
# The paper's ten zero-shot benchmarks, of which ARC has two parts.
PAPERS_TASKS = tuple(
    f"{task}=benchmarks/{task}.*"
    for task in (
        *("copa", "hellaswag", "lambada", "openbookqa", "piqa", "race", "sciq"),
        *("arc_easy", "arc_challenge", "socialiqa", "winogrande"),
    )
)

# Seeds, conditions, and changes to OPTIONS.
SIZES: dict[str, tuple[int, tuple[str, ...], dict]] = {
    "smoke": (1, ("loopformer", "base_loop"), {"geometry_tokens": 64}),
    "demo": (1, USUAL, {"schedule_tokens": 2**13}),
    "small": (3, USUAL, {}),
    "paper": (
        1,
        USUAL,
        {"schedule_tokens": 2**20, "geometry_tokens": 2**13, "tasks": PAPERS_TASKS},
    ),
}


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, options = pick_variant(SIZES, size)
    return loopjax.Study(
        title=f"One model for every budget (elastic:{size})",
        config=f"loopformer:{size}",
        conditions=CONDITIONS,
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | options,
        measure=measure,
        report=report,
        check=check,
    )
