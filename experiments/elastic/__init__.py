"""LoopFormer (arXiv 2602.11451) at every budget, beside its baselines."""

from typing import Any

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax_configs.loopformer import RELATIVES
from loopjax_experiments.common import benchmarks
from loopjax_experiments.common.tasks import conditions_on
from loopjax_experiments.elastic.claims import LOOKUPS
from loopjax_experiments.elastic.measure import check, measure
from loopjax_experiments.elastic.report import report

TMLT: Any = RELATIVES["tmlt_early_exit_consistency"]
WEIGHT_1 = {"objective.shortcut_weight": 1.0}

# Each tests one reason why TMLT's early-exit form might win at low budgets.
SUSPECTS: dict[str, Condition] = {
    "loopformer_one_shortcut": {"objective.group_rows": 0},
    # Times of 0 to 1 barely turn sinusoids that a loop's index turns by whole radians.
    "loopformer_whole_units": lambda config: {"model.modulation_scale": float(config.model.loops)},
    "tmlt_fractions": lambda config: TMLT | {"model.modulation_scale": 1 / config.model.loops},
    # The authors' sampler seldom draws equal steps, and their loss has a tenth of the weight.
    "loopformer_weight_1": WEIGHT_1,
    "tmlt_weight_1": TMLT | WEIGHT_1,
    "loopformer_fast_modulation": {"optimizer.rates": ()},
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

EXITING = ("loopformer", "early_exit", "early_exit_consistency", "tmlt_early_exit_consistency")
# On lookups every model is right at full depth, so only those that can stop early are compared.
IN_SMALL = (*EXITING, "base", "base_loop", "tmlt", *(f"{LOOKUPS}_{name}" for name in EXITING))
# The config `lookups`, made small enough for a search over every rival's rate.
FEWER_STATES = {
    "task.states": 8,
    "task.length": 16,
    "model.vocab_size": 16,
    "model.context": 16,
    "model.ffn_width": 64,
    "optimizer.learning_rate": 2e-2,
    "train.steps": 5000,
    "train.validate_every": 500,
}
RATE_FACTORS = (0.5, 1.0, 2.0)

OPTIONS = {"budgets": (), "schedule_tokens": 2**15, "geometry_tokens": 2**12, "hard_lookups": 4}
OPTIONS |= benchmarks.OPTIONS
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
    "small": (5, IN_SMALL, {"schedule_tokens": 2**13}),
    "paper": (
        1,
        USUAL,
        {"schedule_tokens": 2**20, "geometry_tokens": 2**13, "tasks": PAPERS_TASKS},
    ),
}


def _on_lookups(size: str) -> dict[str, Any]:
    """The task and model of the config `lookups`, but with this study's loops and schedule."""
    own = loopjax.load_config("lookups:demo", FEWER_STATES)
    if size == "smoke":
        own = loopjax.load_config("lookups:smoke")
    model = ("vocab_size", "width", "ffn_width", "context", "rotary_base", "embedding_std")
    keys = (
        *(f"model.{key}" for key in (*model, "heads", "blocks", "tie_head")),
        "optimizer.learning_rate",
        *("train.batch_size", "train.steps", "train.length", "train.validate_every"),
        "eval.tasks",
    )
    return {"task": own.task.to_dict()} | {key: own[key] for key in keys}


def _rate_owner(name: str) -> str:
    """A variant takes the rate of the model that it varies."""
    if name in ("base_half", "base_quarter"):
        return "base"
    if name in ("loopformer", *RELATIVES):
        return name
    return "loopformer" if name.startswith("loopformer") else "tmlt_early_exit_consistency"


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, options = pick_variant(SIZES, size)
    conditions = CONDITIONS | conditions_on(LOOKUPS, _on_lookups(size), CONDITIONS)
    owners = {name: _rate_owner(name) for name in CONDITIONS}
    owners |= {f"{LOOKUPS}_{name}": f"{LOOKUPS}_{owner}" for name, owner in owners.items()}
    return loopjax.Study(
        title=f"One model for every budget (elastic:{size})",
        config=f"loopformer:{size}",
        conditions=conditions,
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | options,
        measure=measure,
        report=report,
        check=check,
        rate_factors=RATE_FACTORS if size == "small" else (),
        rate_from=owners,
    )
