"""The paper's claims about halting, on each task."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from loopjax.report.claims import Claim, by_seed, compare, each_seed, out_of_reach
from loopjax.report.results import Results
from loopjax_experiments.halting.measure import FRONT

PRIOR, JOINT = "geometric_prior", "joint_linear"
TASKS = {"mano": "MANO", "parity": "Parity"}


def claims(results: Results) -> Iterator[Claim]:
    for task, title in TASKS.items():
        for claim in _on_a_task(results.where(task=task)):
            yield claim._replace(claim=f"{title}: {claim.claim}")
    text = "Ouro's own gate is not always the best rule"
    yield out_of_reach(text, "3.13 against 3.94 loops", "it needs Ouro's 1.4 billion weights")


def _on_a_task(results: Results) -> Iterator[Claim]:
    def of(trajectory: str, metric: str, **at: object) -> Results:
        return results.where(trajectory=trajectory, metric=metric, **at)

    def depth(trajectory: str, readout: str) -> Results:
        return of(trajectory, "depth_at_95", readout=readout)

    def mean_depth(trajectory: str) -> float:
        return float(np.mean([*by_seed(depth(trajectory, "gate")).values()] or np.inf))

    sides, floor = (
        (of(name, "accuracy") for name in (PRIOR, "one_loop")),
        of(PRIOR, "guess_accuracy"),
    )
    yield compare(
        "the prior's model is more accurate than one_loop (our control)",
        "",
        *sides,
        floor=floor,
        style=".1%",
    )

    # The floor of a depth is that of stopping every question at the same loop.
    sooner = partial(compare, expect="lower", floor=depth(PRIOR, "fixed"), style=".2f")
    text = "the prior's best readout exits sooner than joint_linear's gate"
    yield sooner(text, "1.38 against 2.80", depth(PRIOR, FRONT), depth(JOINT, "gate"))
    gates = [name for name in results.distinct("trajectory") if name.startswith("joint_")]
    best = min(gates, key=mean_depth, default=JOINT)
    if best != JOINT:
        text = f"that readout exits sooner than the best joint gate, {best}"
        yield sooner(text, "", depth(PRIOR, FRONT), depth(best, "gate"))

    rise = each_seed(of(PRIOR, "exit_depth", readout="top1"), lambda each: each[-1] - each[0])
    text = "under the prior, the hardest questions take more loops than the easiest"
    yield compare(text, "", rise, 0, style=".2f")
    text = "under the prior, top1 exits sooner than a refitted gate"
    yield sooner(text, "As soon, or sooner", depth(PRIOR, "top1"), depth(PRIOR, "refit_mlp"))
    text = "a refitted gate exits sooner on the prior's model than on joint_linear"
    yield sooner(text, "", depth(PRIOR, "refit_mlp"), depth(JOINT, "refit_mlp"))
    text = "on joint_linear, a refitted gate is within half a loop of its own gate"
    sides, floor = (depth(JOINT, name) for name in ("refit_mlp", "gate")), depth(JOINT, "fixed")
    yield compare(text, "", *sides, expect="equal", within=0.5, floor=floor, style=".2f")
    gain = each_seed(of(PRIOR, "latency"), lambda each: each[-1] - each[0])
    yield compare("exiting at the first loop, not the last, saves time", "", gain, 0, style=".0%")
