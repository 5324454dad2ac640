"""Accuracies, bits per byte and perplexity from the scores of a benchmark's requests."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from loopjax.errors import require
from loopjax.evaluation.benchmarks.items import Benchmark, Item, Request

# Each request's log-probability in nats, and whether it is the greedy continuation.
ByRequest = Mapping[Request, tuple[float, bool]]


class Estimate(NamedTuple):
    value: float
    # The standard error, which a single item does not have.
    error: float | None = None


def measure(benchmark: Benchmark, scores: ByRequest) -> dict[str, Estimate]:
    """A metric is reported only if every item has it."""
    require(benchmark.items, f"The benchmark '{benchmark.task}' has no items to measure.")
    by_item = [_item_metrics(item, scores) for item in benchmark.items]
    metrics = {
        name: mean([values[name] for values in by_item])
        for name in by_item[0]
        if all(name in values for values in by_item)
    }
    if "log_perplexity" in metrics:
        metrics["perplexity"] = exponential(*metrics.pop("log_perplexity"))
    return metrics


def _item_metrics(item: Item, scores: ByRequest) -> dict[str, float]:
    gold = item.requests[item.gold]
    log_probability, is_greedy = scores[gold]
    metrics = _accuracies(item, scores) if len(item.requests) > 1 else {}
    if item.is_last_word:
        metrics = {"acc": float(is_greedy), "log_perplexity": -log_probability}
    metrics["bits_per_byte"] = -log_probability / math.log(2) / len(gold.continuation.encode())
    return metrics


def _accuracies(item: Item, scores: ByRequest) -> dict[str, float]:
    log_probabilities = np.array([scores[request][0] for request in item.requests], np.float64)
    continuations = [request.continuation for request in item.requests]
    # The harness leaves out the space that joins a choice to its context; OLMES counts it.
    choice_lengths = [len(text.removeprefix(" ")) for text in continuations]
    with np.errstate(divide="ignore", invalid="ignore"):
        rankings = {
            "acc": log_probabilities,
            "acc_norm": log_probabilities / choice_lengths,
            "acc_per_char": log_probabilities / [len(text) for text in continuations],
        }
        if item.unconditional:
            priors = [scores[request][0] for request in item.unconditional]
            rankings["acc_uncond"] = log_probabilities - priors
    # argmax would choose a NaN, and a diverged model would seem to score at chance.
    return {
        name: math.nan if np.isnan(ranking).any() else float(ranking.argmax() == item.gold)
        for name, ranking in rankings.items()
    }


def mean(values: Sequence[float]) -> Estimate:
    sample = np.array(values, np.float64)
    if sample.size == 1:
        return Estimate(float(sample[0]))
    with np.errstate(invalid="ignore"):
        return Estimate(float(sample.mean()), float(sample.std(ddof=1) / math.sqrt(sample.size)))


def exponential(value: float, error: float | None) -> Estimate:
    """The error is carried through to first order, where the harness takes a bootstrap."""
    with np.errstate(over="ignore"):
        value = float(np.exp(value))
    return Estimate(value, None if error is None else value * error)


def ratio(sums: Float[np.ndarray, " parts"], sizes: Float[np.ndarray, " parts"]) -> Estimate:
    """The ratio of the totals, with an error that takes the parts as independent."""
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(sums.sum() / sizes.sum())
        if len(sums) < 2:
            return Estimate(value)
        spread = (sums - value * sizes).std(ddof=1)
        return Estimate(value, float(spread / sizes.mean() / math.sqrt(len(sums))))
