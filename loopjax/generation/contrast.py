"""Sets the last loop against the first (LoopCD, arXiv 2610.02185): z + weight * (z - z_first).

The first loop's logits come from the same pass. Its states go through the coda as a sequence of
their own, so the coda has a second cache.
"""

import dataclasses
from numbers import Real

import jax
from jaxtyping import Array, Float, PyTree

from loopjax.errors import require
from loopjax.generation.depth import Depth
from loopjax.layers.linear import Hidden
from loopjax.model.cache import Cache
from loopjax.model.config import ModelConfig
from loopjax.model.contexts import CODA, within
from loopjax.model.output import Output
from loopjax.model.spec import Batch, RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import At, Observer, first_carry
from loopjax.recurrence.observers import Capture
from loopjax.recurrence.plan import Plan

# Long before this, the difference alone chooses the token.
MOST_CONTRAST = 100


def checked_contrast(config: ModelConfig, depth: Depth, weight: float | None) -> float:
    if weight is None:
        return 0.0
    require(
        isinstance(weight, Real) and not isinstance(weight, bool) and 0 <= weight <= MOST_CONTRAST,
        f"contrast must be a number from 0 to {MOST_CONTRAST}, such as 0.3, not {weight!r}.",
    )
    if weight:
        require_first_logits(config)
        require(
            depth.loops > 1,
            "contrast has no effect at 1 loop, where the last loop is the first. Raise loops, or "
            "leave it out.",
        )
        require(
            depth.readout is None,
            "With a readout, tokens leave the loop and their first states are not kept, so there "
            "is nothing to contrast with. Leave out contrast, or the readout or policy.",
        )
    return float(weight)


def require_first_logits(config: ModelConfig) -> None:
    causes = {
        "each of its layers has a loop of its own": config.groups > 1,
        "its steps depend on the depth, so only the last state is an answer": config.reads_schedule,
        "it answers from a mixture of all its states": config.mixes_states,
        "its router takes tokens out of the loop, and keeps no first state": config.routes,
        f"with cache_sharing={config.cache_sharing} it keeps no first state": config.cache_budget,
    }
    for cause, holds in causes.items():
        require(
            not holds,
            f"contrast needs the logits after the first loop, which this model lacks: {cause}. "
            "Leave contrast out.",
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _WithFirstState:
    """Keeps the state after the first iteration, beside what another observer keeps."""

    other: Observer | None

    def init(self, state: PyTree, plan: Plan) -> tuple[PyTree, PyTree]:
        return state, first_carry(self.other, state, plan)

    def __call__(self, carry: tuple[PyTree, PyTree], at: At, state: PyTree) -> tuple:
        first, observed = carry
        if self.other is not None:
            observed = self.other(observed, at, state)
        return Capture(1)(first, at, state), observed


def forward_with_first(
    model: LoopedTransformer, batch: Batch, spec: RunSpec, cache: Cache, first_cache: Cache
) -> tuple[Output, Hidden, Cache]:
    """The pass, what the head would read after its first loop, and the coda's second cache."""
    output = model.forward(batch, spec.but(observe=_WithFirstState(spec.observe)), cache)
    first, observed = output.observed
    context = within(model.context(batch, spec), CODA)
    features, coda = model.finish(model.groups[0].read(first), context, first_cache.coda)
    return dataclasses.replace(output, observed=observed), features, first_cache._replace(coda=coda)


def contrasted(
    last: Float[Array, "*rows vocab"], first: Float[Array, "*rows vocab"], weight: Array | float
) -> Float[Array, "*rows vocab"]:
    """In this form a weight of 0 gives `last` to the bit."""
    return last + weight * (last - first)
