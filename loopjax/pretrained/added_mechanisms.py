"""Mechanisms that can join a trained model, and first weights with which they change nothing."""

from collections.abc import Collection
from typing import Any

from loopjax.layers.parameters import Parameters
from loopjax.model.config import ModelConfig
from loopjax.registry import registered

_MEMORY = ("memory_gate", "memory_gate_bias", "memory_norm_eps")
# Each key of `model.` that adds a mechanism, and those that go with it.
MECHANISMS = {
    "injection": ("adapter_bias", "state_std"),
    "modulation": ("modulation_scale",),
    "gate": (),
    "step_scale": (),
    "loop_norm": (),
    "local_slots": _MEMORY,
    "global_slots": _MEMORY,
    "lora_rank": ("lora_loops", "lora_blocks", "lora_layers"),
    "cell": ("options",),
    "block": ("options",),
}


def additions(source: ModelConfig, asked: ModelConfig, chosen: Collection[str]) -> dict[str, Any]:
    """The settings of each mechanism that was `chosen`, and that `source` lacks."""
    absent, has, wants = vars(ModelConfig()), vars(source), vars(asked)
    added = [key for key in MECHANISMS if key in chosen and has[key] == absent[key] != wants[key]]
    return {key: wants[key] for name in added for key in (name, *MECHANISMS[name]) if key in chosen}


def with_additions(trained: Parameters, fresh: Parameters, has_looped: bool) -> Parameters:
    """`fresh` holds drawn values of what `trained` lacks. A user's own stay as drawn."""
    every = fresh | trained
    tables = (registered("cell", table) for table in ("INJECTIONS", "MECHANISMS", "GATES"))
    for mechanism in dict.fromkeys(each for table in tables for each in table.values()):
        mechanism.make_neutral(every, fresh, has_looped)
    return every
