"""The paper's claims about Mealy machines."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from loopjax.report.claims import Claim, compare, each_seed, out_of_reach
from loopjax.report.results import Results
from loopjax_experiments.mealy.measure import OFF_FRONTIER, swap_position

FINAL, SAMPLED, MATCHED = "final_only", "sampled_prefix", "matched_random_exit"
HEADLINE = FINAL, SAMPLED


def claims(results: Results) -> Iterator[Claim]:
    length = results.config.task.length
    middle = swap_position(length)

    def of(condition: str, metric: str = "exit_accuracy", **at: int) -> Results:
        return results.where(condition=condition, metric=metric, **at)

    def late(condition: str, times: int = 2, metric: str = "endpoint_accuracy") -> Results:
        return of(condition, metric, length=length, loop=times * length)

    def frozen(condition: str, delay: int, what: str = "frozen", **at: int) -> Results:
        return of(condition, f"appearance_{what}_accuracy", delay=delay, **at)

    higher = partial(compare, floor=results.where(metric="guess_accuracy"), style=".1%")
    lower, equal = partial(higher, expect="lower"), partial(higher, expect="equal", within=0.05)

    def lag(loops: list[float]) -> float:
        return float(np.abs(loops - np.arange(1, length + 1)).mean())

    yield equal(
        f"{FINAL} computes answer k at loop k, to within half a loop on average",
        "Exactly",
        each_seed(of(FINAL, "appearance_loop"), lag),
        0,
        within=0.5,
        floor="",
        style=".2f",
    )
    yield higher(
        f"A swap as the answer appears steers {FINAL}; a swap two loops later does not",
        "All 237 swaps steer the answer",
        of(FINAL, "swap_success"),
        of(FINAL, "off_frontier_swap_success", loop=middle + OFF_FRONTIER),
        floor="",
    )
    text = "After that swap, all later answers are right, to within 5 points"
    yield equal(text, "In all 237 swaps", of(FINAL, "swap_continuation_exact"), 1, floor="")
    text = "The swapped answer has faded by loop 2H"
    yield lower(text, "It fades", of(FINAL, "swap_success_at_2h"), of(FINAL, "swap_success"))

    yield lower(f"{FINAL} has lost its answer by loop 2H", "22.3%", late(FINAL), of(FINAL))
    text = f"At loop 2H, {SAMPLED} beats {FINAL}"
    yield higher(text, "99.8% against 22.3%", late(SAMPLED), late(FINAL))
    # With a short trace, its trained exit may be as late as 2H.
    sides = late(MATCHED, 4), late(FINAL, 4)
    yield higher(f"At loop 4H, {MATCHED} beats {FINAL}", "97.9% against 22.3%, at 2H", *sides)
    whole = (late(name, metric="trajectory_exact") for name in (SAMPLED, "all_prefix"))
    text = f"At loop 2H, {SAMPLED} has all H answers right more often than all_prefix"
    yield higher(text, "96.0% against 74.3%", *whole, floor="")
    text = "At loop 4H, jitter beats slack"
    yield higher(text, "Much better", late("jitter", 4), late("slack", 4))
    text = f"progressive needs more training steps than {MATCHED} to reach length H"
    sides = of("progressive", "curriculum_step"), of(MATCHED, "curriculum_step")
    stages = {*of("progressive", "curriculum_stage").values()}
    stages |= {*of(MATCHED, "curriculum_stage").values()}
    claim = compare(text, "It learns at 1 of 3 seeds, and the other at all 3", *sides, style=",.0f")
    yield claim.untested("they ended at different stages" if len(stages) > 1 else None)

    text = f"{SAMPLED} fails when frozen as its answers appear"
    yield lower(text, "4.1% against 100%", frozen(SAMPLED, 0), of(SAMPLED))
    text = f"Frozen two loops later, {SAMPLED} recovers to within 5 points"
    yield equal(text, "99.8% against 100%", frozen(SAMPLED, 2), of(SAMPLED))
    text = f"Frozen two loops later, {MATCHED} is still below 95%"
    yield lower(text, "It needs 4 loops", frozen(MATCHED, 2), 0.95)
    text = f"{FINAL} fails with only its first {middle} positions frozen"
    yield lower(text, "11.9% at most", frozen(FINAL, 0, "prefix_frozen"), of(FINAL))
    third, second = (frozen(FINAL, 0, "frozen_position", position=k) for k in (3, 2))
    yield lower(
        f"When frozen, {FINAL} is less accurate at position 3 than at position 2",
        "68% at position 3",
        third,
        second,
    )
    yield out_of_reach(
        "The released maze network fails when frozen at once, but not 4 loops later",
        "0 of 32 against 32 of 32",
        "the maze study uses a smaller network",
    )

    longer = (
        of(name, "endpoint_accuracy", length=2 * length, loop=2 * length) for name in HEADLINE
    )
    yield higher(f"Our own claim: on 2H actions, {FINAL} beats {SAMPLED} at loop 2H", "", *longer)
    text = f"Our own claim: at loop 4H, little_decay_longer is worse than {SAMPLED}"
    yield lower(text, "", late("little_decay_longer", 4), late(SAMPLED, 4))
