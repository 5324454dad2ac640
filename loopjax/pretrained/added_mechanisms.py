"""Mechanisms that can join a trained model, and first weights with which they change nothing."""

import fnmatch
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from loopjax.errors import require
from loopjax.layers.parameters import Parameters
from loopjax.model.config import ModelConfig

# Its softplus is 1.
UNIT_STEP_SCALE = math.log(math.e - 1)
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
# The layers that read each of a block's norms.
_READERS = {
    "attention_norm": ("attention.query", "attention.key", "attention.value"),
    "ffn_norm": ("ffn.up", "ffn.gate"),
}


def additions(source: ModelConfig, asked: ModelConfig, chosen: Collection[str]) -> dict[str, Any]:
    """The settings of each mechanism that was `chosen`, and that `source` lacks."""
    absent, has, wants = vars(ModelConfig()), vars(source), vars(asked)
    added = [key for key in MECHANISMS if key in chosen and has[key] == absent[key] != wants[key]]
    return {key: wants[key] for name in added for key in (name, *MECHANISMS[name]) if key in chosen}


def with_additions(trained: Parameters, fresh: Parameters, has_looped: bool) -> Parameters:
    """`fresh` holds drawn values of the weights that `trained` lacks. A user's own stay as drawn.

    A model that `has_looped` needs its state from the iteration before. In another, the first
    iteration is the trained one, and takes a whole step.
    """
    every = fresh | trained
    for name in fnmatch.filter(fresh, "groups.*.memory.*_read.project.kernel"):
        every[name] = jnp.zeros_like(fresh[name])
    for name in fnmatch.filter(fresh, "groups.[0-9]*.adapter.kernel"):
        eye = jnp.eye(fresh[name].shape[1])
        every[name] = jnp.concatenate([has_looped * eye, eye])
    for name in fnmatch.filter(fresh, "groups.*.step_bias"):
        # A whole step of the loop's input, and nearly all of the state or nearly none.
        every[name] = jnp.full_like(fresh[name], UNIT_STEP_SCALE)
        rate = name.replace("step_bias", "log_rate")
        every[rate] = jnp.full_like(fresh[rate], -6.0 if has_looped else 3.0)
    for name in () if has_looped else fnmatch.filter(fresh, "groups.*.step_scales"):
        every[name] = fresh[name].at[0].set(UNIT_STEP_SCALE)
    for name in fnmatch.filter(fresh, "groups.*.blocks.*.modulation.kernel"):
        _modulate(every, name.removesuffix(".modulation.kernel"))
    return every


def _modulate(every: Parameters, block: str) -> None:
    """A modulated block's norms have no weights, so theirs move to the layers around them."""
    gains = [every.pop(f"{block}.{norm}.gain") - 1 for norm in _READERS]
    every[f"{block}.modulation.kernel"] *= 0
    every[f"{block}.modulation.bias"] = jnp.concatenate([*map(jnp.ones_like, gains), *gains])
    for norm, readers in _READERS.items():
        if (shift := every.pop(f"{block}.{norm}.bias", None)) is None:
            continue
        for layer in (f"{block}.{reader}" for reader in readers):
            if (kernel := every.get(f"{layer}.kernel")) is not None:
                require(
                    f"{layer}.bias" in every,
                    "Modulation cannot join a model whose norms have biases and whose layers have "
                    "none. Leave out model.modulation.",
                )
                every[f"{layer}.bias"] += jnp.matmul(shift, kernel, precision="highest")
