"""Compute, retain, reuse (arXiv 2610.19768): seven ways to train a looped Mealy-machine runner."""

from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax.tasks.mealy import HELD_OUT_MACHINES, HELD_OUT_TRACES
from loopjax_experiments.mealy.claims import HEADLINE
from loopjax_experiments.mealy.measure import measure
from loopjax_experiments.mealy.report import report

# Both random-exit conditions draw from 1 to H + 8 loops, the upper end of the jittered range.
RANDOM_EXIT = {"depth.extra": 8, "task.read_extra": 8}
JITTER = {"depth.kind": "jitter", "depth.jitter": 8, "task.read_extra": 4}
LITTLE_DECAY = {"optimizer.weight_decay": 0.01}


def _deeper(keys: dict, probe_early: int = 0) -> Condition:
    """The conditions that run more than H loops, which are compared with one another."""

    def condition(config: ConfigDict) -> dict:
        if config.task.get("pass_accuracy") == 0:  # The paper's recipe, with stages by the clock.
            return keys
        # They learn more slowly, and under a strong decay one may lose the task for good.
        slower = {"train.steps": config.train.steps * 3 // 2, **LITTLE_DECAY}
        # Probed at its trained exit, a curriculum runs ahead of what the shallow draws can do.
        return keys | slower | ({"task.probe_early": probe_early} if probe_early else {})

    return condition


CONDITIONS: dict[str, Condition] = {
    "final_only": {"task.supervise": "final"},
    "all_prefix": {"task.supervise": "all"},
    "sampled_prefix": {"task.supervise": "sampled"},
    "slack": _deeper({"depth.extra": 4, "task.read_extra": 4}),
    "jitter": _deeper(JITTER, probe_early=4),
    "progressive": _deeper({"depth.kind": "progressive", **RANDOM_EXIT}, probe_early=7),
    "matched_random_exit": _deeper({"depth.kind": "random_exit", **RANDOM_EXIT}, probe_early=7),
}
PUBLISHED = tuple(CONDITIONS)
# What does retention depend on? The last two ask whether anything else makes up for the decay.
SAMPLED = {"task.supervise": "sampled", **LITTLE_DECAY}
CONDITIONS |= {
    "little_decay": SAMPLED,
    "little_decay_adamw": SAMPLED | {"optimizer.kind": "adamw"},
    "little_decay_longer": lambda config: SAMPLED | {"train.steps": 2 * config.train.steps},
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
