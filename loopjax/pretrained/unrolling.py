"""A looped model at one depth as a plain transformer, with a layer for each pass of a block."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from loopjax.errors import UserError, require
from loopjax.layers.lora import at_iteration
from loopjax.layers.parameters import named_parameters, skeleton_of, with_parameters
from loopjax.limits import MOST_BLOCKS
from loopjax.model.cell import prepared
from loopjax.model.config import PLAIN, ModelConfig
from loopjax.model.network import hand_on
from loopjax.model.transformer import LoopedTransformer
from loopjax.pretrained.added_mechanisms import MECHANISMS
from loopjax.pretrained.mapping import mappings
from loopjax.recurrence.plan import Plan

log = logging.getLogger("loopjax")

Arrays = dict[str, np.ndarray]
# These return to their defaults: adapters are merged, and the others set up an absent mechanism.
_UNUSED = (
    "lora_rank",
    *(key for name in ("lora_rank", "modulation", "local_slots") for key in MECHANISMS[name]),
)
# Each of a block's two layers: its norm, and the matrix that writes to the stream.
_LAYERS = (("attention_norm", "attention.out"), ("ffn_norm", "ffn.down"))


def _obstacles(config: ModelConfig) -> list[str]:
    found = {
        "its own cell or block": config.cell or config.block,
        "its registers": config.registers,
        "the injection of the loop's input (model.injection)": config.injection != "none",
        "the norm after each iteration (model.loop_norm)": config.loop_norm,
        "the norm before the coda (model.coda_norm)": config.coda_norm,
        "the router, which mixes its states (model.gate)": config.gate == "router",
        "its memory banks": config.local_slots or config.global_slots,
        "keys and values that iterations share (model.cache_sharing)": (
            config.cache_sharing != "none"
        ),
        "the norms after its layers (model.norm_placement)": config.norm_placement != "pre",
    }
    return [part for part, is_there in found.items() if is_there]


def _plain_settings(config: ModelConfig, loops: int) -> ModelConfig:
    obstacles, layers = _obstacles(config), int(config.block_passes(loops))
    require(
        not obstacles,
        f"The model cannot be unrolled, since a plain transformer has no place for "
        f"{' or '.join(obstacles)}. Export it without unrolling.",
    )
    require(
        layers <= MOST_BLOCKS,
        f"{loops} loops make {layers:,} layers, past the limit of {MOST_BLOCKS:,}. Lower them.",
    )
    unused = {key: getattr(ModelConfig, key) for key in _UNUSED}
    changes: dict[str, Any] = PLAIN | unused | {"prelude": 0, "coda": 0}
    plain = dataclasses.replace(config, **changes, blocks=layers)
    targets = (mapping for mapping in mappings() if mapping.is_plain)
    nearest = min(targets, key=lambda mapping: (len(mapping.misfits(plain)), mapping.model_type))
    if misfits := nearest.misfits(plain):
        raise UserError(
            f"The model cannot be unrolled into a family that transformers has. The nearest, "
            f"{nearest.model_type}, has no place for {', '.join(misfits)}. Export it without "
            "unrolling."
        )
    return plain


def unrolled(model: LoopedTransformer, loops: int) -> LoopedTransformer:
    """Its weights are on the host, where passes that share an array hold it once."""
    settings = _plain_settings(model.config, loops)
    model.check({"inputs": np.zeros((1, 1), np.int32)}, loops)
    if model.config.gate != "none":
        # It is read only by a readout, so the logits are those of the looped model.
        log.info("The exit gate is left out: every token runs all %d loops.", loops)
    plain = skeleton_of(LoopedTransformer, settings)
    parameters: dict[str, Any] = named_parameters(model)
    for index, layer in enumerate(_passes(model, loops)):
        parameters |= {f"groups.0.blocks.{index}.{key}": value for key, value in layer.items()}
    hand_on(model, plain)
    return with_parameters(plain, parameters)


def _passes(model: LoopedTransformer, loops: int) -> Iterator[Arrays]:
    yield from map(_merged, model.prelude)
    for group in model.groups:
        cell: Any = prepared(group, Plan.fixed(loops))
        for slot, block in ((slot, block) for slot in range(loops) for block in cell.blocks):
            layer, gates = _merged(at_iteration(block, slot + 1)), np.ones((2, 1), np.float32)
            if block.modulation is not None:
                gates, gains = np.asarray(block.modulation.planned_signals(slot))
                for (norm, _), gain in zip(_LAYERS, gains, strict=True):
                    layer |= {f"{norm}.gain": 1 + gain, f"{norm}.bias": np.zeros_like(gain)}
            if model.config.step_scale is not None:
                gates = gates * np.asarray(jax.nn.softplus(cell.step_scales[...][slot]))
            for (_, last), gate in zip(_LAYERS, gates, strict=True):
                scaled = (key for key in layer if key.startswith(f"{last}.") and (gate != 1).any())
                layer |= {key: layer[key] * gate for key in scaled}
            yield layer
    yield from map(_merged, model.coda)


def _merged(block: nnx.Module) -> Arrays:
    """With each adapter added to its matrix."""
    arrays = {name: np.asarray(x, jnp.float32) for name, x in named_parameters(block).items()}
    for layer in [name.removesuffix(".lora_a") for name in arrays if name.endswith(".lora_a")]:
        change = arrays.pop(f"{layer}.lora_a") @ arrays.pop(f"{layer}.lora_b")
        arrays[f"{layer}.kernel"] = arrays[f"{layer}.kernel"] + change
    return arrays
