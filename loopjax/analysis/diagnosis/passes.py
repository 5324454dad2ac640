"""The compiled passes over one batch. Everything that they return is small, and on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from loopjax.analysis.diagnosis.motion import Motion, Sums
from loopjax.device_memory import held_bytes, require_memory
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import READOUTS, Exit, Readout
from loopjax.layers.experts import CHOSEN
from loopjax.model.by_depth import read_by_depth
from loopjax.model.dtypes import reconfigured
from loopjax.model.network import Batch, Network
from loopjax.model.predictions import Prediction, predict
from loopjax.model.readout_scores import refusal, trace_readouts
from loopjax.model.spec import RunSpec, Span
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batch_size import scoring_row_bytes
from loopjax.parallel.batches import place_batch
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import mesh_of
from loopjax.recurrence.edits import Freeze
from loopjax.recurrence.plan import Plan

Depths = Int[np.ndarray, "batch *positions"]
LESS_MEMORY = "Lower --max-length or --loops, or add --param-dtype bfloat16."


class Passes:
    """`loops` is the full depth, that every shorter run is compared with."""

    def __init__(self, model: Network, loops: int) -> None:
        self.model, self.loops, self.mesh = model, loops, mesh_of(model)
        self.shards, self._plan = row_shards(self.mesh), Plan.fixed(loops)
        self.config = model.config if isinstance(model, LoopedTransformer) else None

    @property
    def readouts(self) -> tuple[Readout, ...]:
        """Those that the model supplies, but for `fixed`, which is only fewer loops."""
        config = self.config
        named = (readout for name, readout in READOUTS.items() if name != "fixed")
        return tuple(readout for readout in named if config and not refusal(config, readout))

    def survey(self, batch: Batch, deepest: int) -> tuple[Prediction, Sums]:
        """The prediction at each depth up to `deepest`, and the sums of `Motion`."""
        if self.config:
            rows, length = batch["inputs"].shape[:2]
            # Each depth's prediction is 13 bytes a position, on the device and again on the host.
            row = scoring_row_bytes(self.config, self.mesh, length, True) + 26 * deepest * length
            needed = rows // self.shards * row + held_bytes(self.model)
            require_memory(needed, self.mesh, f"reading {rows} x {length:,} tokens", LESS_MEMORY)
        return self._call(_survey, batch, Plan.fixed(deepest))

    def stopped(self, batch: Batch, after: Depths, exits: bool) -> Prediction:
        return self._call(_stopped, batch, self._plan, Span(last=after, keeps_keys=exits))  # type: ignore[arg-type]

    def under(self, batch: Batch, policy: Policy) -> tuple[Prediction, Float[np.ndarray, "..."]]:
        """With real exits, and each position's depth."""
        return self._call(_under, batch, _budget(policy.loops, self.loops), policy.exit)

    def with_hindsight(self, batch: Batch) -> Prediction:
        """With routers that compare each token with later ones, as they did in training."""
        return self._call(_with_hindsight, batch, self._plan)

    def with_last_cache(self, batch: Batch) -> Prediction:
        """As if each token after a row's first answer had been generated under that cache."""
        return self._call(_with_last_cache, batch, self._plan)

    def experts(self, batch: Batch) -> Int[np.ndarray, "loops layers batch positions chosen"]:
        return self._call(_experts, batch, self._plan)

    def scores(self, batch: Batch) -> Float[np.ndarray, "loops batch length readouts"]:
        return self._call(functools.partial(_scores, readouts=self.readouts), batch, self._plan)

    def _call(self, function: Callable, batch: Batch, *rest: Any) -> Any:
        with jax.set_mesh(self.mesh):
            return jax.device_get(function(self.model, place_batch(batch, self.mesh), *rest))


@functools.cache
def _budget(loops: int, most: int) -> Plan:
    """Kept, since making a plan takes long enough to show in a small model's timing."""
    return jax.device_get(Plan.fixed(loops, most))


@jax.jit
def _survey(model: Network, batch: Batch, plan: Plan) -> tuple[Prediction, Sums]:
    motion, read = Motion(batch["has_answer"]), functools.partial(predict, model, batch=batch)
    predictions, (_, sums) = read_by_depth(model, batch, plan.max_loops, read, edit=motion)
    return predictions, sums


@jax.jit
def _stopped(model: Network, batch: Batch, plan: Plan, span: Span) -> Prediction:
    if span.keeps_keys or (isinstance(model, LoopedTransformer) and model.config.registers):
        return predict(model, model.forward(batch, RunSpec(plan, span)).state, batch)
    assert span.last is not None
    return predict(model, model.run(batch, plan, Freeze(span.last)).state, batch)


@jax.jit
def _under(model: Network, batch: Batch, plan: Plan, exit: Exit | None) -> tuple[Prediction, Array]:
    output = model.forward(batch, RunSpec(plan, exit, live=batch["live"] if exit else None))
    depths = plan.loops if output.exit_loops is None else output.exit_loops.mean(0)
    return predict(model, output.state, batch), jnp.broadcast_to(depths, batch["weights"].shape)


@jax.jit
def _with_hindsight(model: Network, batch: Batch, plan: Plan) -> Prediction:
    return predict(model, model.forward(batch, RunSpec(plan, causal_routing=False)).state, batch)


@jax.jit
def _with_last_cache(model: Network, batch: Batch, plan: Plan) -> Prediction:
    model, is_scored = reconfigured(model, cache_sharing="last"), batch["weights"] > 0
    prompts = jnp.where(is_scored.any(1), is_scored.argmax(1) + 1, is_scored.shape[1])
    spec = RunSpec(plan, live=batch["live"], prompt_lengths=prompts)
    return predict(model, model.forward(batch, spec).state, batch)


@jax.jit
def _experts(model: Network, batch: Batch, plan: Plan) -> Array:
    return model.forward(batch, RunSpec(plan, capture=(CHOSEN,))).captured[CHOSEN]


@functools.partial(jax.jit, static_argnames="readouts")
def _scores(
    model: LoopedTransformer, batch: Batch, plan: Plan, readouts: tuple[Readout, ...]
) -> Array:
    shape = batch["weights"].shape
    columns = jnp.broadcast_to(jnp.arange(shape[1]), shape)
    return trace_readouts(model, readouts, batch, RunSpec(plan), columns, lambda x: x[..., :0])
