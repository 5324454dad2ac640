"""The paper's claims, and their counterparts on the controlled pair."""

from collections.abc import Iterator

import numpy as np

from loopjax.report.claims import Claim, compare, each_seed
from loopjax.report.results import Results
from loopjax_configs.memory import PUBLISHED_START
from loopjax_experiments.memory.measure import BANKS

# Each claim, its published figures, the model that it favours, and the other.
MATHS = (
    ("Loops lower maths bits per byte", "1.687 against 2.163", "loop3", "base"),
    ("They lower them to below a model of the same FLOPs", "1.687 against 1.801", "loop3", "deep"),
    ("Five loops lower them further", "", "loop5", "loop3"),
    ("Seven loops lower them further", "1.659 against 1.687", "loop7", "loop3"),
    ("Memory lowers them further", "1.616 against 1.687", "open", "loop3"),
    ("With memory they stay below the same FLOPs", "1.616 against 1.761", "open", "deep_wide"),
    ("Gates that start open beat balanced ones", "", "open", "balanced"),
    ("Gates that start open beat closed ones", "", "open", "closed"),
)
COMMONSENSE = (
    ("Loops raise commonsense accuracy", "50.1% against 47.7%", "loop3", "base"),
    ("Three loops have more of it than seven", "", "loop3", "loop7"),
    ("Memory raises it", "51.1% against 50.1%", "open", "loop3"),
    ("A deeper model has more still", "52.3% against 51.1%", "deep", "open"),
)
PAIR = (
    ("Our pair: loops help to compose", "", "permutations_loop3", "permutations_base"),
    ("Our pair: memory helps to recall", "", "facts_open", "facts_loop3"),
    ("Our pair: it does so better than a wider model", "", "facts_open", "facts_wide"),
)


def later_less_earlier(by_layer: list[float]) -> float:
    half = len(by_layer) // 2
    return float(np.mean(by_layer[-half:]) - np.mean(by_layer[:half])) if half else np.nan


def claims(results: Results) -> Iterator[Claim]:
    def of(metric: str, condition: str) -> Results:
        return results.where(metric=metric, condition=condition)

    for text, published, *names in MATHS:
        sides = (of("maths_bits_per_byte", name) for name in names)
        yield compare(text, published, *sides, expect="lower")
    for rows, metric, guess in (
        (COMMONSENSE, "olmes_accuracy", "olmes_guess"),
        (PAIR, "accuracy", "guess_accuracy"),
    ):
        for text, published, *names in rows:
            sides, floor = (of(metric, name) for name in names), of(guess, names[0])
            yield compare(text, published, *sides, floor=floor, style=".1%")

    for text, metric, name in (
        ("Later layers loop more", "expected_loops", "loop3"),
        *((f"Later layers open their {bank} gate more", f"{bank}_gate", "open") for bank in BANKS),
    ):
        gap = each_seed(of(f"{metric}_by_layer", name), later_less_earlier)
        yield compare(f"{text}: the later half less the earlier", "", gap, 0, style=".2f")
    for bank in BANKS:
        text = f"Layers that loop more open their {bank} gate more: the correlation"
        yield compare(text, "", of(f"{bank}_gate_correlation", "open"), 0, style=".2f")
    as_published = all(results.config[key] == value for key, value in PUBLISHED_START.items())
    gained = of("loops_gained", "loop3" if as_published else "loop3_published_start")
    text = "From scales of -7, looping sets in during training: the expected loops gained"
    yield compare(text, "near a loss of 3.27", gained, 0, style=".2f")
