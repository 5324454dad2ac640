"""LoopFormer (arXiv 2602.11451) at every budget, beside its baselines."""

import loopjax
from loopjax.config import pick_variant
from loopjax.studies import benchmarks
from loopjax_configs.loopformer import BASELINES
from loopjax_experiments.elastic.measure import check, measure
from loopjax_experiments.elastic.report import report

CONDITIONS: dict = {
    "loopformer": {},
    "loopformer_uniform": {"objective.sampler": "uniform"},
    **BASELINES,
    # Where the paper's text and its authors' code differ, these follow the text.
    "loopformer_logits": {"objective.consistency": "logits"},
    "loopformer_zero": {"model.modulation_init": "zero"},
}
ON_REQUEST = ("tmlt_early_exit", "loopformer_logits", "loopformer_zero")
USUAL = tuple(name for name in CONDITIONS if name not in ON_REQUEST)

OPTIONS = {"budgets": (), "schedule_tokens": 2**15, "geometry_tokens": 2**12, **benchmarks.OPTIONS}

# Seeds, conditions, and changes to OPTIONS.
SIZES: dict[str, tuple[int, tuple[str, ...], dict]] = {
    "smoke": (1, ("loopformer", "base_loop"), {"geometry_tokens": 64}),
    "demo": (1, USUAL, {"schedule_tokens": 2**13}),
    "small": (3, USUAL, {}),
    "paper": (1, USUAL, {"schedule_tokens": 2**20, "geometry_tokens": 2**13}),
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
