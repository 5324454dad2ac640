"""A language model's loss against mean depth, under real exits by token."""

import bisect
import dataclasses
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.advice import flops_share
from loopjax.analysis.diagnosis.examples import CHOOSING, VERIFYING, of_task
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.search import Sample, ladders, running_tally
from loopjax.analysis.diagnosis.tally import Tally
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import find_readout
from loopjax.model.flops import forward_flops
from loopjax.report.results import Row
from loopjax.tasks.text import TextData

# A few batches tell readouts apart. The winner's threshold is then set on the whole half.
GLANCE, CURVE_POINTS = 4, 6
# So that the other half, too, stays within the share.
HEADROOM = 0.99


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(config.model.loops >= 4, "The reuse study halves the depth: model.loops starts at 4.")
    require(0 < options.flops_share <= 1, "measure.flops_share must be above 0 and at most 1.")
    for name in np.atleast_1d(options.readouts).tolist():
        find_readout(name)


class Bench:
    """Alternate windows of the validation text choose a policy, and the others measure it."""

    def __init__(self, model: loopjax.LoopedTransformer, run: loopjax.Run) -> None:
        config = parse_config(run.config)
        self.length, self.passes = config.text_model()[1], Passes(model, model.loops)
        self.share, self.full = HEADROOM * run.options.flops_share, Policy(model.loops)
        cache, tokenizer = run.folder / "data", model.tokenizer
        data = TextData(
            config.data, length=self.length, batch_size=1, seed=0, cache=cache, tokenizer=tokenizer
        )
        examples = dataclasses.replace(of_task(data), is_text=True)
        self.choosing, self.verifying = (
            [(b, self.passes.under(b, self.full)[0]) for b in examples.half(h, self.passes.shards)]
            for h in (CHOOSING, VERIFYING)
        )

    def tally(self, policy: Policy, sample: Sample) -> Tally:
        *_, tally = running_tally(self.passes, policy, sample, is_text=True)
        return tally

    def flops(self, policy: Policy, tally: Tally) -> float:
        return flops_share(self.passes, policy, tally.depth, self.length) or 0

    def affordable(self, ladder: list[Policy], sample: Sample) -> Policy | None:
        """The most careful policy within the share of FLOPs."""
        count = bisect.bisect(
            ladder, self.share, key=lambda p: self.flops(p, self.tally(p, sample))
        )
        return ladder[count - 1] if count else None

    def best(self, families: list[list[Policy]]) -> list[Policy] | None:
        """The ladder that gives the least loss within the share."""
        glance = self.choosing[:GLANCE]
        reached = [(own, policy) for own in families if (policy := self.affordable(own, glance))]
        return min(reached, key=lambda pair: self.tally(pair[1], glance).loss, default=[None])[0]


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    bench, loops = Bench(model, run), model.loops
    whole = forward_flops(model.config, bench.length, loops)
    yield {"metric": "full_loss", "value": bench.tally(bench.full, bench.verifying).loss}
    yield {"metric": "full_flops", "value": whole}
    for loop in range(1, loops + 1):
        loss = bench.tally(Policy(loop), bench.verifying).loss
        yield {"metric": "loss_by_loop", "value": loss, "loop": loop}
    if run.condition == "lm_half":
        return

    thresholds, names = ladders(bench.passes, bench.choosing[0][0]), run.options.readouts
    for delay in np.atleast_1d(run.options.delays).tolist():
        families = [
            [Policy(loops, readout.name, threshold, delay) for threshold in own]
            for readout, own in thresholds.items()
            if readout.name in np.atleast_1d(names)
        ]
        if not (ladder := bench.best(families)):
            continue
        about = {"delay": delay, "readout": ladder[0].readout}
        if policy := bench.affordable(ladder, bench.choosing):
            tally = bench.tally(policy, bench.verifying)
            values = {"loss": tally.loss, "depth": tally.depth, "threshold": policy.threshold}
            values["flops"] = whole * bench.flops(policy, tally)
            yield from ({"metric": f"exit_{k}", "value": v, **about} for k, v in values.items())
        for place in np.unique(np.linspace(0, len(ladder) - 1, CURVE_POINTS).astype(int)):
            tally = bench.tally(ladder[place], bench.verifying)
            yield {"metric": "loss_by_depth", "value": tally.loss, "depth": tally.depth, **about}
