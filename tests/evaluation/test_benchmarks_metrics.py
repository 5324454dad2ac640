import math

import numpy as np
import pytest

from loopjax.evaluation.benchmarks import Benchmark, Item, Request, measure


def choice_item(context, continuations, gold):
    return Item(
        tuple(Request(context, text) for text in continuations),
        gold,
        tuple(Request("Answer:", text) for text in continuations),
    )


def measured(items, log_probabilities, greedy=()):
    benchmark = Benchmark("task", "harness", 0, tuple(items))
    scores = {
        request: (value, request.continuation in greedy)
        for request, value in zip(benchmark.requests(), log_probabilities, strict=True)
    }
    return measure(benchmark, scores)


@pytest.mark.parametrize(
    ("gold", "metric"), list(enumerate(["acc", "acc_norm", "acc_per_char", "acc_uncond"]))
)
def test_each_normalisation_prefers_its_own_choice(gold, metric):
    # Without the space: -3, -1, -1.1, -10. With it: -1.5, -0.9, -0.825, -6.7.
    item = choice_item("Q", [" a", " ninechars", " éé€", " no"], gold)
    metrics = measured([item], [-3, -9, -3.3, -20, -3, -9, -3.3, -30])
    accuracies = {name: value for name, value in metrics.items() if name.startswith("acc")}
    assert len(accuracies) == 4
    assert accuracies == {name: (float(name == metric), None) for name in accuracies}


def test_standard_error_is_the_one_in_the_harness_logs():
    # GPT-2 on ARC-Easy: 1,041 of 2,376 right is logged as 0.4381 +- 0.0102.
    items = [Item((Request("", " a"), Request("", " b")), int(i >= 1041)) for i in range(2376)]
    value, error = measured(items, [-1, -2])["acc"]
    assert (round(value, 4), round(error, 4)) == (0.4381, 0.0102)
    assert error == pytest.approx(math.sqrt(value * (1 - value) / 2375))


def test_a_tie_goes_to_the_first_choice():
    assert measured([choice_item("Q", [" a", " b"], 0)], [-1] * 4)["acc"][0] == 1
    assert measured([choice_item("Q", [" a", " b"], 1)], [-1] * 4)["acc"][0] == 0


def test_bits_per_byte_counts_bytes_and_averages_over_items():
    items = [Item((Request("Q", " €"),), 0), Item((Request("Q", " a"),), 0)]
    metrics = measured(items, [math.log(2**-4), math.log(2**-6)])
    assert metrics == {"bits_per_byte": pytest.approx((2.0, 1.0))}


def test_last_word_accuracy_is_greedy_and_perplexity_is_per_word():
    items = [Item((Request("Q", word),), 0, is_last_word=True) for word in (" a", " longer")]
    metrics = measured(items, [math.log(1 / 2), math.log(1 / 8)], greedy=[" longer"])
    assert set(metrics) == {"acc", "perplexity", "bits_per_byte"}
    assert metrics["acc"][0] == 0.5
    assert metrics["perplexity"][0] == pytest.approx(4)


def test_perplexity_error_agrees_with_a_bootstrap():
    rng = np.random.default_rng(0)
    losses = rng.exponential(3.7, 2000)
    items = [Item((Request(str(i), " a"),), 0, is_last_word=True) for i in range(2000)]
    bootstrap = np.exp(rng.choice(losses, (1000, 2000)).mean(axis=1)).std()
    assert measured(items, -losses)["perplexity"][1] == pytest.approx(bootstrap, rel=0.08)


def test_a_diverged_model_does_not_score_at_chance():
    metrics = measured([choice_item("Q", [" a", " b"], 0)], [math.nan] * 4)
    assert all(math.isnan(value) for value, _ in metrics.values())
