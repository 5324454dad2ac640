"""What a network predicts from a state, without keeping its logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from loopjax.model.chunks import in_chunks
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer


class Prediction(NamedTuple):
    """A position with several outputs is right if all are, and as sure as the least sure."""

    answer: Int[Array, "*positions outputs"]
    confidence: Float[Array, "*positions"]
    loss: Float[Array, "*positions"]
    right: Bool[Array, "*positions"]


def judged(batch: Batch, right: Any) -> Any:
    """In a task that is scored whole, a position is right only if all of its example's are."""
    if "scored_whole" not in batch:
        return right
    axes = tuple(range(1 - batch["weights"].ndim, 0))
    whole = (right | (batch["weights"] == 0)).all(axes, keepdims=True)
    return whole.__array_namespace__().broadcast_to(whole, right.shape)


def predict(model: Network, state: PyTree, batch: Batch) -> Prediction:
    def summarise(logits: Array, targets: Array) -> Prediction:
        targets = targets.reshape(*targets.shape[: batch["weights"].ndim], -1)
        logits = logits.reshape(*targets.shape, -1)
        answer = logits.argmax(-1)
        confidence = jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, -1)).min(-1)
        loss = cross_entropy(logits, targets).sum(-1)
        return Prediction(answer, confidence, loss, (answer == targets).all(-1) & ~jnp.isnan(loss))

    if not isinstance(model, LoopedTransformer):
        return summarise(model.read(state, batch), batch["targets"])
    logits = model.for_chunks().logits
    return in_chunks(
        lambda features, targets: summarise(logits(features), targets),
        model.config.classes,
        model.features(state, batch),
        batch["targets"],
    )
