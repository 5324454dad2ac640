"""The looped language models' designs, trained on the same tokens and compared on equal terms."""

import functools
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, override, pick_variant
from loopjax_experiments.families.designs import (
    DESIGNS,
    OURO,
    matched,
    parameters,
    parcae,
    training_flops,
    untied,
)
from loopjax_experiments.families.measure import check, measure
from loopjax_experiments.families.report import LONG, SAME_FLOPS, SLOW, UNTIED, report

REUSE = {"reuse.share": 0.5, "reuse.sequences": 0.5}
PRIOR = {"objective.kind": "prior", "objective.prior": "uniform"}
OPTIONS = {
    "exits": ("loop", "ouro", "prior", "loop_reuse", "ouro_reuse"),
    "readouts": ("gate", "entropy", "kl", "hidden_l2"),
    "delays": (0, 1),
    "hard_lookups": 4,
}
# Each of these takes the rate of a design.
VARIED = {
    **dict.fromkeys(("loop_reuse", "prior"), "loop"),
    **{name + LONG: name for name in ("half", *SLOW)},
    "ouro_reuse": "ouro",
    "parcae_half": "parcae",
    "mor_half": "mor_expert",
}
RATE_FACTORS = (0.5, 1.0, 2.0)
ON_TEXT = {
    "model.injection": "none",
    "model.loop_norm": False,
    "depth.kind": "fixed",
    "depth.max_loops": None,
    "depth.gradient_loops": None,
}
# The first has no loop, and the twin of the second would be that of the plain loop.
NO_TWIN = ("transformer", "drawn")
TWINS = tuple(name + UNTIED for name in DESIGNS if name not in NO_TWIN)
HALVING = ("half", "half_long", "prior", "loop_reuse", "ouro_reuse", "mor_half")
USUAL = (*DESIGNS, *(name + LONG for name in SLOW), *TWINS, *HALVING)
# Seeds, conditions, the config, changes to it, and whether the rate is searched.
SIZES: dict[str, tuple[int, tuple[str, ...], str, dict, bool]] = {
    "smoke": (1, ("loop", "mor_expert", "half"), "lookups:smoke", {}, False),
    "demo": (1, (*DESIGNS, "half"), "lookups:demo", {}, False),
    "small": (3, USUAL, "lookups:demo", {}, True),
    "paper": (3, USUAL, "lm:base", ON_TEXT, True),
}


def halved(config: ConfigDict) -> dict[str, Any]:
    return {"model.loops": config.model.loops // 2}


def for_longer(condition: Callable[[ConfigDict], dict], config: ConfigDict) -> dict[str, Any]:
    """A falling rate flattens any curve, so only a longer run shows that a plateau is a limit."""
    return condition(config) | {"train.steps": 3 * config.train.steps}


def parcae_at_half(config: ConfigDict) -> dict[str, Any]:
    return halved(config) | parcae(override(config, halved(config)))


def routed_to_half(config: ConfigDict) -> dict[str, Any]:
    """Each iteration keeps half of the tokens of the one before, or more in a deep loop."""
    kept = 1 - 2 / config.model.loops
    shares = tuple(kept**done for done in range(config.model.loops))
    return {"model.cell": "mor_expert", "model.options.capacities": shares}


def get_study(size: str = "demo", own: Condition | None = None) -> loopjax.Study:
    """`own` adds a design of yours, as the keys that make it: `{"model.cell": MyCell}`."""
    seeds, chosen, config, changes, searches = pick_variant(SIZES, size)
    designs = DESIGNS | ({} if own is None else {"own": own})
    again = {name + SAME_FLOPS: name for name in designs if name != "loop"}
    # Unshared blocks are another model, and so have a search of their own.
    followers = {key: name for key, name in again.items() if name != "transformer"}
    twins = {name + UNTIED: name for name in designs if name not in NO_TWIN}
    equal = {name: functools.partial(matched, each, parameters) for name, each in designs.items()}
    conditions: dict[str, Condition] = {
        **equal,
        **{name + LONG: functools.partial(for_longer, equal[name]) for name in SLOW},
        **{
            key: functools.partial(matched, designs[name], training_flops)
            for key, name in again.items()
        },
        **{key: functools.partial(untied, designs[name]) for key, name in twins.items()},
        "half": halved,
        "half_long": functools.partial(for_longer, halved),
        "prior": PRIOR,
        "parcae_half": functools.partial(matched, parcae_at_half, parameters),
        "loop_reuse": REUSE,
        "ouro_reuse": functools.partial(matched, OURO | REUSE, parameters),
        "mor_half": functools.partial(matched, routed_to_half, parameters),
    }
    return loopjax.Study(
        title=f"Looped language models on equal terms (families:{size})",
        config=loopjax.load_config(config, changes),
        conditions=conditions,
        default_conditions=(*chosen, *(["own"] if own is not None else [])),
        seeds=seeds,
        options=OPTIONS,
        measure=measure,
        report=report,
        check=check,
        rate_factors=RATE_FACTORS if searches else (),
        rate_from=followers | twins | VARIED,
    )
