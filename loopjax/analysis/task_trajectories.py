"""A language model's trajectories on an evaluation task, with each scored token as a unit."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from loopjax.analysis.trajectory import Exits, Trajectory
from loopjax.errors import require
from loopjax.evaluation.benchmarks import Benchmark, measure
from loopjax.evaluation.perplexity import text_windows
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.tasks import EvalTask
from loopjax.evaluation.windows import Window
from loopjax.halting.readouts import Readout

PerGroup = Float[np.ndarray, " groups"]


class Part(NamedTuple):
    """Half of a task. A group of windows is one request of `benchmark`, or one window of text."""

    groups: list[list[Window]]
    benchmark: Benchmark | None
    size_in_bytes: float = 0
    cut_prompts: int = 0

    @property
    def metric(self) -> str:
        items = self.benchmark.items if self.benchmark else ()
        judged = items and all(len(item.requests) > 1 or item.is_last_word for item in items)
        return "acc" if judged else "bits_per_byte"

    def value(self, log_probability: PerGroup, is_greedy: PerGroup) -> float:
        if self.benchmark is None:
            return -log_probability.sum() / math.log(2) / self.size_in_bytes
        return measure(self.benchmark, self._scores(log_probability, is_greedy))[self.metric][0]

    def right(self, log_probability: PerGroup, is_greedy: PerGroup) -> PerGroup:
        """Whether each request's item is answered rightly."""
        assert self.benchmark
        scores, items = self._scores(log_probability, is_greedy), self.benchmark.items
        alone = (dataclasses.replace(self.benchmark, items=(item,)) for item in items)
        right = [measure(benchmark, scores)["acc"][0] for benchmark in alone]
        return np.repeat(right, [len(item.requests) for item in items])

    def _scores(self, log_probability: PerGroup, is_greedy: PerGroup) -> dict:
        assert self.benchmark
        requests = (request for item in self.benchmark.items for request in item.requests)
        pairs = zip(log_probability.tolist(), is_greedy.tolist(), strict=True)
        return dict(zip(requests, pairs, strict=True))


def halves(scorer: Scorer, task: EvalTask, limit: int | None) -> tuple[Part, Part]:
    """Alternate items, or windows of text: one half to calibrate on, and one to test on."""
    parts = []
    if task.text:
        documents = task.text.documents(scorer.tokenizer, scorer.length)
        windows, sizes = text_windows(scorer, documents, limit)
        parts = [Part([[w] for w in windows[i::2]], None, sizes[i::2].sum()) for i in (0, 1)]
    else:
        # The first of MATH's benchmarks is the whole, and the others repeat it by subject.
        benchmarks = task.benchmarks[:1] if task.name == "math" else task.benchmarks
        every = [item for benchmark in benchmarks for item in benchmark.items]
        for start in (0, 1):
            items = tuple(dataclasses.replace(item, unconditional=()) for item in every[start::2])
            benchmark = dataclasses.replace(task.benchmarks[0], items=items)
            requests = [request for item in items for request in item.requests]
            groups, are_cut = scorer.windows_of(requests)
            cut = benchmark.items_among(set(compress(requests, are_cut)))
            parts.append(Part(groups, benchmark, cut_prompts=cut))
    require(
        parts[1].groups,
        f"{task.name} has too little data. Half of the data is used to choose the exit thresholds "
        "and the other half to score them, so give at least two items, or two windows of text.",
    )
    return parts[0], parts[1]


def record_part(scorer: Scorer, part: Part, readouts: Sequence[Readout], name: str) -> Trajectory:
    """Its accuracy is the part's metric, negated where that is bits per byte."""
    recorded = scorer.record(part.groups, name, readouts)
    owners = np.repeat(np.arange(len(recorded)), [values.shape[1] for values in recorded])
    log_probability, missed, *scores = np.moveaxis(np.concatenate(recorded, axis=1), -1, 0)

    def by_group(exits: Exits) -> tuple[PerGroup, PerGroup]:
        at = exits - 1, np.arange(len(owners))
        sums, misses = (
            np.bincount(owners, x[at], len(recorded)) for x in (log_probability, missed)
        )
        return sums, misses == 0

    def judge(exits: Exits) -> float:
        return part.value(*by_group(exits)) * (1 if part.metric == "acc" else -1)

    right = log_probability
    if part.metric == "acc":
        depths = range(1, len(log_probability) + 1)
        right = np.stack([part.right(*by_group(np.full(len(owners), d)))[owners] for d in depths])
    return Trajectory({r.name: s for r, s in zip(readouts, scores, strict=True)}, right, judge)


def run_part(scorer: Scorer, part: Part, name: str) -> dict[str, float]:
    """The part's metric, and the mean depths if the scorer has an exit."""
    scores = scorer.sums(part.groups, name)
    depths = scores.mean_depths(0)
    value = part.value(scores.log_probability[0], scores.is_greedy[0])
    return {part.metric: value} | {key: estimate.value for key, estimate in depths.items()}
