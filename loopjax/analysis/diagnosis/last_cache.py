"""What it costs a model to keep only the last loop's keys and values, and what that saves."""

from collections.abc import Iterator

import jax

from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.analysis.diagnosis.survey import metric_rows, row
from loopjax.device_memory import held_bytes
from loopjax.layers.block import NoCache
from loopjax.model.cost import empty_cache
from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction
from loopjax.report.results import Row

LAST_CACHE = "last_cache"
# Tokens run one after another here, which is many times slower than any other pass.
MOST_BATCHES = 8


def why_no_last_cache(passes: Passes, batch: Batch) -> str | None:
    config = passes.config
    if config is None or config.visibility == "bidirectional":
        return "this model does not generate, and so has no cache"
    if config.routes:
        return "this model routes its tokens, so a token sees other ones in each loop"
    if not config.reads_own_keys:
        return "this model's loops already share their keys and values"
    if "segments" in batch:
        return "these rows pack several examples, each with a prompt of its own"
    if not (batch["weights"].cumsum(1) > batch["weights"])[batch["weights"] > 0].any():
        return "each example has one answer, which the prompt alone decides"
    return None


class LastCache:
    """The prompt ends at a row's first answer, so on text it is a single token."""

    def __init__(self, passes: Passes, first: Batch, is_text: bool) -> None:
        self.passes, self.reason = passes, why_no_last_cache(passes, first)
        self.metrics, self.length = RunningMetrics(is_text), first["weights"].shape[-1]
        self._batches = 0

    def add(self, batch: Batch, full: Prediction) -> None:
        if self.reason or self._batches == MOST_BATCHES:
            return
        self._batches += 1
        try:
            self.metrics.add(batch, self.passes.with_last_cache(batch), full)
        except NoCache:
            self.reason = "attention of your own has no cache"

    @property
    def share(self) -> float:
        """Of the bytes of a cache with a slot for each loop, for a row as long as these."""

        def size(sharing: str) -> int:
            assert self.passes.config
            config = self.passes.config.changed(cache_sharing=sharing)
            sizes = 1, self.length, self.passes.loops
            return held_bytes(jax.eval_shape(lambda: empty_cache(config, *sizes)))

        return size("last") / size("none")

    def rows(self) -> Iterator[Row]:
        if not self.reason:
            yield from metric_rows(LAST_CACHE, self.metrics)
            yield row(LAST_CACHE, "cost_error", self.metrics.error)
            yield row(LAST_CACHE, "cache_share", self.share)
