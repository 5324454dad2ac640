"""The paper's claims, and their counterparts on the controlled pair."""

from collections.abc import Iterator, Sequence

import numpy as np

from loopjax.report.claims import Claim, compare, each_seed, out_of_reach
from loopjax.report.results import Results
from loopjax_configs.memory import PUBLISHED_START
from loopjax_experiments.common.benchmarks import why_too_brief
from loopjax_experiments.memory.measure import BANKS

PUBLISHED_ONSET = 3.27
# Each claim, its published figures, the model that it favours, and the other.
Comparisons = Sequence[tuple[str, str, str, str]]
MATHS = (
    ("Loops lower maths bits per byte", "1.687 against 2.163", "loop3", "base"),
    ("Loops beat a model of the same FLOPs on maths", "1.687 against 1.801", "loop3", "deep"),
    ("Five loops beat three on maths", "", "loop5", "loop3"),
    ("Seven loops beat three on maths", "1.659 against 1.687", "loop7", "loop3"),
    ("Memory lowers maths bits per byte", "1.616 against 1.687", "open", "loop3"),
    ("Memory beats the same FLOPs on maths", "1.616 against 1.761", "open", "deep_wide"),
    ("Gates that start open beat balanced ones", "", "open", "balanced"),
    ("Gates that start open beat closed ones", "", "open", "closed"),
)
COMMONSENSE = (
    ("Loops raise commonsense accuracy", "50.1% against 47.7%", "loop3", "base"),
    ("Three loops beat seven on commonsense", "", "loop3", "loop7"),
    ("Memory raises commonsense accuracy", "51.1% against 50.1%", "open", "loop3"),
    ("A deeper model beats memory on commonsense", "52.3% against 51.1%", "deep", "open"),
)
TEXT = (
    ("Our text: loops lower validation bits per byte", "", "loop3", "base"),
    ("Our text: loops beat a model of the same FLOPs", "", "loop3", "deep"),
    ("Our text: memory lowers validation bits per byte", "", "open", "loop3"),
)
# Each claim of the thesis on the controlled pair, the model that it favours, and the other.
PAIR = {
    "lookups": (
        ("loops raise accuracy", "loop3", "base"),
        ("loops beat a model of the same FLOPs", "loop3", "deep"),
        ("loops beat a wider model", "loop3", "wide"),
        ("memory raises accuracy further", "open", "loop3"),
    ),
    "facts": (
        ("a model of the same FLOPs stores more than loops do", "deep", "loop3"),
        ("memory raises accuracy", "open", "loop3"),
        ("that deeper model stores more than memory does", "deep", "open"),
        ("memory stores more than its weights would in a wider model", "open", "wide"),
    ),
}
ACCURACY = {"lookups": "hard_accuracy", "facts": "accuracy", "permutations": "accuracy"}


def later_less_earlier(by_layer: list[float]) -> float:
    half = len(by_layer) // 2
    return float(np.mean(by_layer[-half:]) - np.mean(by_layer[:half])) if half else np.nan


def claims(results: Results) -> Iterator[Claim]:
    def of(metric: str, condition: str) -> Results:
        return results.where(metric=metric, condition=condition)

    def fewer_bits(rows: Comparisons, metric: str) -> Iterator[Claim]:
        for text, published, *names in rows:
            yield compare(text, published, *(of(metric, name) for name in names), expect="lower")

    def more_right(rows: Comparisons, metric: str, guess: str) -> Iterator[Claim]:
        for text, published, *names in rows:
            sides, floor = (of(metric, name) for name in names), of(guess, names[0])
            yield compare(text, published, *sides, floor=floor, style=".1%")

    too_brief = why_too_brief(results.config)
    if too_brief:
        yield from (out_of_reach(x[0], x[1], too_brief) for x in (*MATHS, *COMMONSENSE))
    else:
        yield from fewer_bits(MATHS, "maths_bits_per_byte")
        yield from more_right(COMMONSENSE, "olmes_accuracy", "olmes_guess")
    for task, own in PAIR.items():
        rows = [(f"On {task}, {text}", "", f"{task}_{a}", f"{task}_{b}") for text, a, b in own]
        yield from more_right(rows, ACCURACY[task], "guess_accuracy")
    yield from fewer_bits(TEXT, "bits_per_byte")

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
    onset = of("onset_loss", "loop3" if as_published else "loop3_published_start")
    text = "From scales of -7, looping sets in at the paper's loss, to within 0.2"
    published = f"{PUBLISHED_ONSET}, for each GPT-2 token"
    claim = compare(
        text, published, onset, PUBLISHED_ONSET, expect="equal", within=0.2, style=".2f"
    )
    yield out_of_reach(text, published, too_brief) if too_brief else claim
    text = "Under this study's recipe, the expected loops rise in training"
    yield compare(text, "", of("loops_gained", "loop3"), 0, style=".2f")
