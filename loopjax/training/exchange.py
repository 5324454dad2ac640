"""How often devices exchange weights and gradients: as seldom as their memory allows."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from loopjax.backend import TENSOR_AXIS
from loopjax.layers.casts import types_to_cast
from loopjax.training.step import Exchange, Learner

# The most of a step's budget that whole weights and gradients take. The rest is for activations.
WHOLE_SHARE = 0.5
# Where they take less than this, giving them up would hardly help a step to fit.
SLIGHT_SHARE = 0.1


def allowed_exchanges(learner: Learner) -> list[Exchange]:
    """From the fastest to the leanest, within what the config leaves open."""
    config = learner.config
    if not config.mesh.gather_once or learner.mesh.shape["fsdp"] == 1:
        return [learner.exchange]
    once: list[Exchange] = ["step", "micro_batch"] if learner.runs_own_rows else ["step"]
    return once if "mesh.gather_once" in config.chosen else [*once, "iteration"]


def fastest_exchange(learner: Learner, micro_batches: int, budget: float) -> Exchange:
    *faster, leanest = allowed_exchanges(learner)
    if micro_batches == 1 and leanest == "micro_batch":  # It would be the same program.
        return "step"
    roomy = (x for x in faster if whole_bytes(learner, micro_batches, x) <= WHOLE_SHARE * budget)
    return next(roomy, leanest)


def leanest_exchange(learner: Learner, micro_batches: int, budget: float) -> Exchange:
    """For a step that fits in no other way."""
    fastest = fastest_exchange(learner, micro_batches, budget)
    leanest, held = allowed_exchanges(learner)[-1], whole_bytes(learner, micro_batches, fastest)
    saved = held - whole_bytes(learner, micro_batches, leanest)
    return leanest if saved > SLIGHT_SHARE * budget else fastest


def gathers_to_validate(learner: Learner, budget: float) -> bool:
    """Validation has whole batches to make room for, and gathers the weights as they are."""
    if "iteration" not in allowed_exchanges(learner) or not learner.config.mesh.gather_once:
        return learner.config.mesh.gather_once
    parameters = learner.abstract_state.parameters
    return _bytes_of(parameters, parameters, {}) <= WHOLE_SHARE / 2 * budget


def whole_bytes(learner: Learner, micro_batches: int, exchange: Exchange) -> int:
    """What a device holds of gathered weights and unreduced gradients, however large `fsdp` is."""
    if exchange == "iteration":
        return 0
    state, held = learner.abstract_state, 0
    for skeleton, shapes in zip(learner.skeletons, (state.parameters, state.teacher), strict=True):
        types = types_to_cast(skeleton) if learner.runs_own_rows else {}
        held += _bytes_of(shapes, shapes, types)
    gradients = 2 if exchange == "step" and micro_batches > 1 else 1
    return held + gradients * _bytes_of(learner.trained, state.parameters, {})


def _bytes_of(names: Collection[str], shapes: Mapping[str, Any], types: Mapping[str, Any]) -> int:
    total = 0
    for name in names:
        x = shapes[name]
        parts = x.sharding.mesh.shape[TENSOR_AXIS] if TENSOR_AXIS in x.sharding.spec else 1
        total += math.prod(x.shape) * types.get(name, x.dtype).itemsize // parts
    return total
