"""The paper's claims, and the comparisons that ask why one of them fails."""

import itertools
from collections.abc import Iterator

from loopjax.report.claims import (
    HELD,
    Claim,
    compare,
    differences,
    each_seed,
    mean_and_interval,
    out_of_reach,
    still_learning,
    verdict,
)
from loopjax.report.results import Results
from loopjax_experiments.common.benchmarks import why_too_brief

LOOKUPS = "lookups"
TMLT = "tmlt_early_exit_consistency"
# A rival, the divisor of the trained loops, and the published perplexities.
RIVALS = (
    ("base_loop", 1, "10.28 against 10.91"),
    ("tmlt", 1, "10.28 against 10.38"),
    ("early_exit", 1, "10.28 against 11.60"),
    ("early_exit", 2, "11.12 against 11.66"),
    ("early_exit", 4, "14.30 against 12.61, so the paper finds the opposite"),
    ("early_exit_consistency", 2, ""),
    ("early_exit_consistency", 4, ""),
    (TMLT, 2, "11.12 against 12.18"),
    (TMLT, 4, "14.30 against 15.79"),
)
BUDGETS = {1: "full depth", 2: "half depth", 4: "quarter depth"}
# Within this many radians of noise, a curvature says nothing of the model.
LIKE_NOISE = 0.05
PAIRS = (
    *((f"loopformer_{n}", "loopformer") for n in ("zero", "logits", "one_shortcut", "whole_units")),
    ("loopformer_fast_modulation", "loopformer"),
    ("loopformer_weight_1", "loopformer"),
    ("tmlt_weight_1", TMLT),
    ("loopformer_weight_1", "tmlt_weight_1"),
    *((f"loopformer{n}", TMLT) for n in ("", "_zero", "_whole_units")),
    ("loopformer", "tmlt_fractions"),
    ("loopformer_3_blocks", "tmlt_3_blocks"),
)


def claims(text: Results, lookups: Results) -> Iterator[Claim]:
    """Each has the unshared models under one name, `base`."""
    for title, results in (("Text", text), ("Lookups", lookups)):
        own = claims_on_a_task(results, at_full_depth=results is text)
        yield from (x._replace(claim=f"{title}: {x.claim}") for x in own)
    claim, published = "Higher zero-shot accuracy than base_loop", "44.8% against 42.9%"
    if why := why_too_brief(text.config):
        yield out_of_reach(claim, published, why)
    else:
        full = text.where(loop=text.config.model.loops)
        sides = (
            full.where(metric="mean_accuracy", condition=n) for n in ("loopformer", "base_loop")
        )
        yield compare(claim, published, *sides, floor=full.where(metric="mean_guess"), style=".1%")


def claims_on_a_task(results: Results, at_full_depth: bool = True) -> Iterator[Claim]:
    """A task that every model solves at full depth cannot rank them there."""
    model, floor = results.config.model, results.where(metric="guess_perplexity")
    loops, middle = model.loops, max(1, model.loops // 2)

    def of(metric: str, condition: str = "loopformer", **at: int) -> Results:
        return results.where(metric=metric, condition=condition, **at)

    def least_fall(losses: list[float]) -> float:
        return min(a - b for a, b in itertools.pairwise(losses))

    falls = each_seed(of("loss"), least_fall)
    yield compare(
        "every added loop lowers the loss, so the smallest drop is above zero",
        "",
        falls,
        0,
        style=".4f",
    )
    for rival, divisor, published in RIVALS:
        if divisor == 1 and not at_full_depth:
            continue
        sides = (of("perplexity", n, loop=max(1, loops // divisor)) for n in ("loopformer", rival))
        text = f"at {BUDGETS[divisor]}, lower perplexity than {rival}"
        yield compare(text, published, *sides, expect="lower", floor=floor, style=".2f")
    if at_full_depth:
        passes = model.prelude + model.groups * model.blocks * loops + model.coda
        sides = (of("perplexity", name, block_passes=passes) for name in ("base", "loopformer"))
        text = "base has lower perplexity at equal FLOPs"
        yield compare(text, "9.49 against 10.28", *sides, expect="lower", floor=floor, style=".2f")

    gain = of("coarse_first_gain", loop=middle)
    yield compare("large steps do best early (gain in nats)", "", gain, 0)
    at, models = {"loop": middle, "other_loop": loops}, ("loopformer", "early_exit_consistency")
    sides = (of("cka", name, **at) for name in models)
    text = "late loops change the hidden state more than in early_exit_consistency (CKA)"
    yield compare(text, "", *sides, expect="lower", floor=of("noise/cka", **at))
    for name in ("curvature", "entropy"):
        later, first, noise = of(name, loop=middle), of(name, loop=1), of(f"noise/{name}", loop=1)
        text = f"{name} is higher at the middle loop than at the first"
        claim = compare(text, "", later, first, floor=noise)
        distances = (verdict(differences(part, noise), LIKE_NOISE) for part in (later, first))
        if name == "curvature" and all(each == HELD for each in distances):
            claim = claim.untested("so small a model has only the curvature of noise")
        yield claim
    sides = (of("loop_curvature", loop=loop) for loop in (max(3, middle), 2))
    text = "curvature across loops is higher at the middle loop than at the second"
    yield compare(text, "", *sides, floor=of("noise/loop_curvature", loop=2))


def paired_gaps(perplexity: Results, budgets: list[int]) -> Iterator[list[str]]:
    """For each pair that was run, the first's perplexity less the second's at each budget."""
    for pair in PAIRS:
        cells = []
        for budget in budgets:
            sides = [perplexity.where(condition=name, loop=budget) for name in pair]
            if gaps := differences(*sides):
                cells.append(still_learning(*sides) or mean_and_interval(gaps, "+.2f"))
        if cells:
            yield [*pair, *cells]
