"""The chains that GRPO is tried on, and the table of its results."""

import csv
from pathlib import Path

import numpy as np

from loopjax_experiments.rewards.chains import ShortChains, chains

ROOT = Path(__file__).parents[2]


def test_a_long_chain_is_short_ones_in_turn():
    answers = dict(chains(3, 1))
    for prompt, answer in chains(3, 3):
        state = prompt[0]
        for move in prompt[1:]:
            state = answers[state + move]
        assert state == answer


def test_only_an_answer_and_its_end_are_taught():
    batch = ShortChains(4, 0, states=3, longest=2).batch(0)
    for inputs, targets, weights in zip(*batch.values(), strict=True):
        prompt = bytes(inputs[: weights.argmax() + 1].tolist()).decode()
        answer = dict(chains(3, len(prompt) - 1))[prompt]
        assert targets[weights > 0].tolist() == [ord(answer), 256]


def test_the_manual_has_the_kept_results():
    with (ROOT / "experiments/results/rewards.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "exact_match"]
    page = (ROOT / "docs/results/rewards.md").read_text()
    for model in {row["model"] for row in rows}:
        cells = []
        for loops in "3456":
            own = [float(x["value"]) for x in rows if (x["model"], x["loops"]) == (model, loops)]
            cells.append(f"{np.mean(own):.1%} ({min(own):.1%} to {max(own):.1%})")
        assert f" | {' | '.join(cells)} |\n" in page
