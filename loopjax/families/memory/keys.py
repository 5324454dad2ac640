"""The config keys of step scales and memory banks."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from loopjax.settings import Settings, Unread


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryKeys(Settings):
    """Step scales and memory banks.

    Args:
        step_scale: The first value, before a softplus, of a learned scale for each iteration's
            updates.
        local_slots, global_slots: The size of each loop's memory bank, and of the one that all
            share.
        memory_gate, memory_gate_bias, memory_norm_eps: The gates and norms through which they are
            read.
    """

    step_scale: float | None = None
    local_slots: Annotated[int, Field(ge=0, le=2**20)] = 0
    global_slots: Annotated[int, Field(ge=0, le=2**20)] = 0
    memory_gate: Literal["vector", "scalar"] = "vector"
    memory_gate_bias: float = 0.0
    memory_norm_eps: NonNegativeFloat = 1e-5

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if not (values["model.local_slots"] or values["model.global_slots"]):
            keys = ["model.memory_gate", "model.memory_gate_bias", "model.memory_norm_eps"]
            yield keys, "without model.local_slots or model.global_slots"


KEYS = {"memory": MemoryKeys}
