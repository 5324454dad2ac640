"""Rules that stop a loop: a score after each iteration, and the threshold that it must reach."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from loopjax.errors import require, unknown

Score = Float[Array, "*positions"]


class View(NamedTuple):
    """What a readout sees of one iteration. `stopped` is the gate's cumulative probability."""

    iteration: Int[Array, ""]
    state: Float[Array, "*positions width"]
    logits: Float[Array, "*positions_and_outputs classes"]
    stopped: Score


@dataclasses.dataclass(frozen=True)
class Readout:
    """`function(now, before)` stops at or above its threshold, or at or below if it `falls`."""

    name: str
    function: Callable[[View, View], Score]
    falls: bool = False
    reads_logits: bool = True
    # Such a readout has nothing to go on after the first iteration, and never stops there.
    compares: bool = False

    def score(self, now: View, before: View) -> Score:
        score, rows = jnp.asarray(self.function(now, before), jnp.float32), now.stopped.shape
        require(
            score.shape[: len(rows)] == rows,
            f"The readout '{self.name}' must give a score for each position, of shape {rows}, "
            f"not {score.shape}.",
        )
        # A position with several outputs is as sure as the least sure of them.
        score = score.reshape(*rows, -1)
        score = score.max(-1) if self.falls else score.min(-1)
        return jnp.where(self.compares & (now.iteration == 1), jnp.nan, score)

    def stops(self, score: Any, threshold: Any) -> Bool[Array, "*positions"]:
        return score <= threshold if self.falls else score >= threshold


def _entropy(now: View, before: View) -> Score:
    log_p = jax.nn.log_softmax(now.logits)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def _margin(now: View, before: View) -> Score:
    # Two maxima, since top_k sorts on some backends.
    p = jax.nn.softmax(now.logits)
    best = jnp.arange(p.shape[-1]) == p.argmax(-1, keepdims=True)
    return p.max(-1) - jnp.where(best, 0, p).max(-1)


def _kl(now: View, before: View) -> Score:
    log_p, log_q = jax.nn.log_softmax(now.logits), jax.nn.log_softmax(before.logits)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _relative_change(new: Array, old: Array) -> Score:
    return jnp.linalg.norm(new - old, axis=-1) / jnp.linalg.norm(new, axis=-1)


def _logit_change(now: View, before: View) -> Score:
    change = now.logits - before.logits
    return change.std(-1)  # a shift common to all classes changes no prediction


def _cosine_distance(now: View, before: View) -> Score:
    a, b = (x.state / jnp.linalg.norm(x.state, axis=-1, keepdims=True) for x in (now, before))
    return jnp.square(a - b).sum(-1) / 2  # 1 - cos, without cancellation


_CHANGE: dict[str, Any] = {"falls": True, "compares": True}
READOUTS = {
    readout.name: readout
    for readout in (
        Readout("fixed", lambda now, _: 0 * now.stopped + now.iteration, reads_logits=False),
        Readout("gate", lambda now, _: now.stopped, reads_logits=False),
        Readout("entropy", _entropy, falls=True),
        Readout("top1", lambda now, _: jax.nn.softmax(now.logits).max(-1)),
        Readout("margin", _margin),
        Readout("kl", _kl, **_CHANGE),
        Readout("logit_change", _logit_change, **_CHANGE),
        Readout(
            "hidden_l2",
            lambda now, before: _relative_change(now.state, before.state),
            reads_logits=False,
            **_CHANGE,
        ),
        Readout("hidden_cosine", _cosine_distance, reads_logits=False, **_CHANGE),
    )
}
ORACLE = "oracle"

ReadoutLike = str | Callable[[View, View], Score]


def find_readout(readout: ReadoutLike) -> Readout:
    if callable(readout):
        name = getattr(readout, "__name__", type(readout).__name__)
        require(name not in (*READOUTS, ORACLE), f"'{name}' is a shipped readout. Rename yours.")
        return Readout(name, readout)
    require(
        readout != ORACLE,
        "The oracle needs the answers, so it cannot stop a run. It serves only as an upper bound "
        "when readouts are compared. Choose another readout.",
    )
    if readout not in READOUTS:
        raise unknown("readout", readout, READOUTS)
    return READOUTS[readout]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exit:
    """A token leaves `delay` loops after it first reaches the threshold.

    Both are data, so new ones compile nothing.
    """

    readout: Readout = dataclasses.field(metadata={"static": True})
    threshold: Float[ArrayLike, ""]
    delay: Int[ArrayLike, ""] = 0
    # The one position whose readout stops all of its row.
    decide_at: Int[Array, " batch"] | None = None


def make_exit(readout: ReadoutLike | None, threshold: float | None, delay: int = 0) -> Exit | None:
    require(
        isinstance(delay, Integral) and not isinstance(delay, bool) and 0 <= delay < 2**30,
        f"delay must be a whole number of loops from 0, not {delay!r}.",
    )
    if readout is None and threshold is None:
        require(not delay, "A delay needs a readout, such as 'entropy' or 'gate'.")
        return None
    require(readout is not None, "A threshold needs a readout, such as 'entropy' or 'gate'.")
    found = find_readout(readout)  # type: ignore[arg-type]
    require(
        isinstance(threshold, Real) and not math.isnan(threshold),
        f"The readout '{found.name}' needs a threshold, a number, and was given {threshold!r}.",
    )
    return Exit(found, jnp.float32(threshold), int(delay))
