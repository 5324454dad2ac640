"""What to run: the search's finalists, timed, and the chosen one verified on the other half."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopjax.analysis.diagnosis.examples import CHOOSING, VERIFYING, Examples
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.search import Trial, running_metrics
from loopjax.analysis.diagnosis.survey import metric_rows, row
from loopjax.generation.generate import generate
from loopjax.generation.policy import Policy
from loopjax.model.network import Batch
from loopjax.model.token_flops import exit_flops
from loopjax.report.results import Row

# A smaller speed-up could be the clock's noise.
FASTER = 1.05
TIMED_BATCHES, TIMED_TOKENS, REPEATS = 4, 64, 5

FINALIST, POLICY = "finalist", "policy"


class Timed(NamedTuple):
    """A policy, on one of the halves."""

    policy: Policy
    metrics: RunningMetrics
    # Over the full run's. None for a network whose FLOPs are not known.
    flops: float | None
    # The full run's time over the policy's, for `scoring` and for `generation`.
    speed_ups: dict[str, float]

    def rows(self, condition: str) -> Iterator[Row]:
        policy = self.policy
        about: dict[str, object] = {"max_loops": policy.loops}
        if policy.readout:
            about |= {
                "readout": policy.readout,
                "threshold": policy.threshold,
                "delay": policy.delay,
            }
        yield from metric_rows(condition, self.metrics, **about)
        values = {"cost_error": self.metrics.error, "mean_depth": self.metrics.depth}
        values |= {} if self.flops is None else {"flops_share": self.flops}
        values |= {f"{job}_speed_up": ratio for job, ratio in self.speed_ups.items()}
        yield from (row(condition, name, value, **about) for name, value in values.items())


class Advice(NamedTuple):
    """`verified` is the shallowest finalist that was faster, again. `policy` is the one to run."""

    policy: Policy
    finalists: list[Timed]
    verified: Timed | None

    @property
    def recommends(self) -> bool:
        return self.verified is not None and self.verified.policy == self.policy

    def rows(self) -> Iterator[Row]:
        for finalist in self.finalists:
            yield from finalist.rows(FINALIST)
        if self.verified:
            yield from self.verified.rows(POLICY)
        yield row(POLICY, "recommended", self.recommends)


def advise(passes: Passes, examples: Examples, trials: Sequence[Trial], tolerance: float) -> Advice:
    """Only one policy is verified, so that the second half takes no part in the choice."""
    full = Policy(passes.loops)
    finalists = [_timed(passes, examples, CHOOSING, *trial) for trial in trials]
    faster = [each.policy for each in finalists if max(each.speed_ups.values()) >= FASTER]
    if not faster:
        return Advice(full, finalists, None)
    batches = examples.half(VERIFYING, passes.shards)
    pairs = ((batch, passes.under(batch, full)[0]) for batch in batches)
    *_, metrics = running_metrics(passes, faster[0], pairs, examples.is_text)
    verified = _timed(passes, examples, VERIFYING, faster[0], metrics)
    holds = metrics.cost <= tolerance and max(verified.speed_ups.values()) > 1
    return Advice(faster[0] if holds else full, finalists, verified)


def _timed(
    passes: Passes, examples: Examples, half: int, policy: Policy, metrics: RunningMetrics
) -> Timed:
    first = itertools.islice(examples.half(half, passes.shards), TIMED_BATCHES)
    batches = [_filled(batch) for batch in first]
    jobs = {"scoring": _score} | ({"generation": _generate} if examples.is_text else {})
    speed_ups = {
        name: _speed_up(functools.partial(job, passes, batches), Policy(passes.loops), policy)
        for name, job in jobs.items()
    }
    flops = flops_share(passes, policy, metrics.depth, batches[0]["weights"].shape[-1])
    return Timed(policy, metrics, flops, speed_ups)


def flops_share(passes: Passes, policy: Policy, depth: float, length: int) -> float | None:
    if passes.config is None:
        return None
    own = exit_flops(passes.config, length, depth, policy.exit.readout if policy.exit else None)
    return own / exit_flops(passes.config, length, passes.loops, None)


def _filled(batch: Batch) -> Batch:
    """Real rows in place of the spare ones, which exits would skip and a full run would not."""
    real = batch["live"].reshape(len(batch["live"]), -1).any(1)
    rows = np.resize(np.flatnonzero(real), len(real))
    return {name: value[rows] for name, value in batch.items()}


def _score(passes: Passes, batches: list[Batch], policy: Policy) -> None:
    for batch in batches:
        passes.under(batch, policy)


def _generate(passes: Passes, batches: list[Batch], policy: Policy) -> None:
    """Sampled, because a small model's greedy text repeats itself, and so exits too early."""
    ids = batches[0]["inputs"][0][batches[0]["live"][0]]
    assert passes.config
    prompt = ids[: max(1, min(len(ids), TIMED_TOKENS) // 4)].tolist()
    count = min(TIMED_TOKENS, passes.config.context - len(prompt))
    depth: dict[str, Any] = policy._asdict() if policy.readout else {"loops": policy.loops}
    whole: dict[str, Any] = {"stop_tokens": (), "generation_config": False}  # Nothing may end it.
    generate(passes.model, [prompt], count, temperature=1.0, **whole, **depth)


def _speed_up(job: Callable[[Policy], None], full: Policy, policy: Policy) -> float:
    """The median over pairs of runs in turn. The first pair compiles."""

    def seconds(which: Policy) -> float:
        began = time.perf_counter()
        job(which)
        return time.perf_counter() - began

    return statistics.median([seconds(full) / seconds(policy) for _ in range(1 + REPEATS)][1:])
