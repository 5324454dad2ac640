"""Compute, retain, reuse (arXiv 2610.19768): seven ways to train a looped Mealy-machine runner."""

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax.tasks.mealy import HELD_OUT_MACHINES, HELD_OUT_TRACES
from loopjax_experiments.mealy.claims import HEADLINE
from loopjax_experiments.mealy.measure import measure
from loopjax_experiments.mealy.report import report

# Both random-exit conditions draw from 1 to H + 8 loops, the upper end of the jittered range.
RANDOM_EXIT = {"depth.extra": 8, "task.read_extra": 8}
JITTER = {"depth.kind": "jitter", "depth.jitter": 8, "task.read_extra": 4}


def _probed_early(loops: int, keys: dict) -> Condition:
    """Probed at its trained exit, a curriculum runs ahead of what the shallow draws can do."""
    probed = keys | {"task.probe_early": loops}
    return lambda config: keys if config.task.get("pass_accuracy") == 0 else probed


CONDITIONS: dict[str, Condition] = {
    "final_only": {"task.supervise": "final"},
    "all_prefix": {"task.supervise": "all"},
    "sampled_prefix": {"task.supervise": "sampled"},
    "slack": {"depth.extra": 4, "task.read_extra": 4},
    "jitter": _probed_early(4, JITTER),
    "progressive": _probed_early(7, {"depth.kind": "progressive", **RANDOM_EXIT}),
    "matched_random_exit": _probed_early(7, {"depth.kind": "random_exit", **RANDOM_EXIT}),
}
PUBLISHED = tuple(CONDITIONS)
# What does retention depend on? The last two ask whether anything else makes up for the decay.
LITTLE_DECAY = {"task.supervise": "sampled", "optimizer.weight_decay": 0.01}
CONDITIONS |= {
    "little_decay": LITTLE_DECAY,
    "little_decay_adamw": LITTLE_DECAY | {"optimizer.kind": "adamw"},
    "little_decay_longer": lambda config: LITTLE_DECAY | {"train.steps": 2 * config.train.steps},
}

OPTIONS = {
    "machines": HELD_OUT_MACHINES,
    "traces": HELD_OUT_TRACES,
    "delays": (0, 1, 2, 3, 4),
    "learned_accuracy": 0.9,
}

# Seeds, conditions (empty: all), and changes to OPTIONS.
SIZES: dict[str, tuple[int, tuple[str, ...], dict]] = {
    "smoke": (1, HEADLINE, {"machines": 4, "traces": 8, "delays": (0, 1)}),
    "demo": (1, HEADLINE, {}),
    "small": (3, (), {}),
    "paper": (3, PUBLISHED, {}),
}


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, options = pick_variant(SIZES, size)
    return loopjax.Study(
        title=f"Compute, retain, reuse (mealy:{size})",
        config=f"mealy:{size}",
        conditions=CONDITIONS,
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | options,
        measure=measure,
        report=report,
    )
