"""Deep supervision (Wang et al. 2025): a row keeps its example and state until it halts."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from pydantic import NonNegativeFloat

from loopjax.config.depth import POISSON
from loopjax.errors import require
from loopjax.model.network import Network
from loopjax.model.options import code_named
from loopjax.model.predictions import predict
from loopjax.model.spec import Batch, spec_of
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.observers import choose
from loopjax.settings import Loops, Settings, Share, Unread, keys_in
from loopjax.training.objectives.terms import Terms


class Rows(NamedTuple):
    example: dict[str, Array]
    state: PyTree
    # The loops that the example has had. At 0, the row takes the next one that it is offered.
    done: Int[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class DeepSupervision(Settings):
    """A step runs one segment, and a row keeps its example and its state until it halts.

    It logs `solved` and `segments` for the rows that halted.

    Args:
        segments: The most segments that a row gets, by default `model.loops`.
        halt_weight: The weight of the halting head's loss, whose target is whether every cell is
            right. The cells' loss is their mean.
        exploration: The chance, at each step, that a row may halt only if it has had a number of
            segments drawn from 2 to the most.
    """

    section = "objective"
    loops_per_step = 1

    segments: Loops | None = None
    halt_weight: NonNegativeFloat = 0.5
    exploration: Share = 0.1

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        kind = values["depth.kind"]
        if not (values["depth.extra"] or kind in ("jitter", *POISSON)):
            spared = ["extra", "kind"] if kind == "fixed" else ["extra"]
            keys = keys_in(values, "depth", but=spared)
            yield keys, "under deep supervision, where a step runs one loop"
        cell = code_named("cell", values.get("model.cell"))
        if "model.cell" in values and not hasattr(cell, "halt_logits"):
            yield ["objective.halt_weight", "objective.exploration"], "without a halting head"

    def initial_carry(self, model: Network, batch: Batch) -> Rows:
        require(
            isinstance(model, LoopedTransformer) and model.config.resumes,
            "Deep supervision continues the loop from the hidden state of an earlier training "
            "step, and this model cannot do that. It needs a transformer with model.groups=1 "
            "whose iterations are all alike: none may depend on its number or have weights of "
            "its own. Choose another objective.kind.",
        )
        shapes = jax.eval_shape(lambda: model.run(batch, batch["plan"]).state)
        state, rows = jax.tree.map(jnp.zeros_like, shapes), len(batch["inputs"])
        return Rows(_example(batch), state, jnp.zeros(rows, jnp.int32))

    def __call__(
        self, model: Any, batch: Batch, key: PRNGKeyArray, carry: Rows
    ) -> tuple[Terms, Rows]:
        fresh, plan = carry.done == 0, batch["plan"]
        example = choose(fresh, _example(batch), carry.example)
        batch, spec = {**batch, **example}, spec_of(batch)
        output = model.forward(batch, spec.but(state=carry.state, restarts=fresh))
        prediction, done = predict(model, output.state, batch), carry.done + plan.loops

        scored = batch["weights"].sum(1, keepdims=True)
        shares, counts = batch["weights"] / jnp.where(scored > 0, scored, 1), scored[:, 0] > 0
        solved = (prediction.right | (shares == 0)).all(1)
        losses = {"loss_cells": (prediction.loss * shares).sum(1)}
        halts = last = done >= (most := self.segments or model.loops)
        if hasattr(model.groups[0], "halt_logits"):
            losses |= _head_losses(model, batch, output.state, solved, last)
            wants = model.groups[0].gate_logit(output.state, done, model.loops)[:, 0] > 0
            halts |= wants & (done >= self._least_loops(batch, most))

        heads = sum(losses.get(name, 0) for name in ("loss_halt", "loss_continue"))
        losses["loss"] = losses["loss_cells"] + self.halt_weight * heads
        terms = {name: ((x * counts).sum(), counts.sum()) for name, x in losses.items()}
        ended = halts & counts
        terms |= {"solved": ((solved & ended).sum(), ended.sum())}
        terms |= {"segments": ((done * ended).sum(), ended.sum()), **output.side_terms(shares)}
        return terms, Rows(example, output.state, jnp.where(halts, 0, done))

    def _least_loops(self, batch: Batch, most: int) -> Int[Array, " batch"]:
        def draw(key: PRNGKeyArray) -> Int[Array, ""]:
            whether, how_many = jax.random.split(jax.random.fold_in(key, 1))
            explores = jax.random.bernoulli(whether, self.exploration)
            return explores * jax.random.randint(how_many, (), 2, most + 1)

        keys: Any = spec_of(batch).keys
        return jax.vmap(draw)(keys)


def _example(batch: Batch) -> dict[str, Any]:
    return {
        name: x
        for name, x in batch.items()
        if name != "keys" and isinstance(x, jax.Array | np.ndarray) and x.ndim
    }


def _head_losses(
    model: Any,
    batch: Batch,
    state: PyTree,
    solved: Bool[Array, " batch"],
    last: Bool[Array, " batch"],
) -> dict[str, Float[Array, " batch"]]:
    [cell], entropy = model.groups, optax.sigmoid_binary_cross_entropy
    halt, go_on = cell.halt_logits(state).T
    losses = {"loss_halt": entropy(halt, solved)}
    if getattr(cell, "compares", False):  # Q-learning: going on is worth what the next loop is.
        following = model.forward(batch, spec_of(batch).but(state=state)).state
        logits = jax.lax.stop_gradient(cell.halt_logits(following))
        worth = jax.nn.sigmoid(jnp.where(last, logits[:, 0], logits.max(1)))
        losses["loss_continue"] = entropy(go_on, worth)
    return losses


OBJECTIVES = {"deep_supervision": DeepSupervision}
