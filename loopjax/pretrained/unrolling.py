"""A looped model at one depth as a plain transformer, with a layer for each pass of a block."""

import logging
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from loopjax.errors import UserError, require
from loopjax.layers.lora import at_iteration, with_own_adapters
from loopjax.layers.parameters import named_parameters, skeleton_of, with_parameters
from loopjax.layers.scope import Scales
from loopjax.limits import MOST_BLOCKS
from loopjax.model.cell import prepared
from loopjax.model.config import ModelConfig, plain_loop
from loopjax.model.iteration import block_scales
from loopjax.model.layer_kinds import rotary_base_of, window_of
from loopjax.model.network import hand_on
from loopjax.model.transformer import LoopedTransformer
from loopjax.pretrained.mapping import mappings
from loopjax.recurrence.loop import ticks_of
from loopjax.recurrence.plan import Plan

log = logging.getLogger("loopjax")

Arrays = dict[str, np.ndarray]
# Each of a block's two layers: its norm, and the matrices that write to the stream.
_LAYERS = (
    ("attention_norm", ("attention.out.",)),
    ("ffn_norm", ("ffn.down.", "ffn.experts.down.", "ffn.shared.down.")),
)


def _obstacles(config: ModelConfig) -> list[str]:
    found = {
        "its own cell or block": config.cell or config.block,
        "its registers": config.registers,
        **{each.description: not each.unrolls for each in config.mechanisms},
        "the norm after each iteration (model.loop_norm)": config.loop_norm,
        "the norm before the coda (model.coda_norm)": config.coda_norm,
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
        f"{loops} loops make {layers:,} layers, past the limit of {MOST_BLOCKS:,}. Unroll fewer "
        "loops.",
    )
    plain = config.changed(**plain_loop(), prelude=0, coda=0, blocks=layers, lora_rank=0)
    plain = plain.changed(**_by_pass(config, loops))
    targets = (mapping for mapping in mappings() if mapping.is_plain)
    nearest = min(targets, key=lambda mapping: (len(mapping.misfits(plain)), mapping.model_type))
    if misfits := nearest.misfits(plain):
        raise UserError(
            f"The model cannot be unrolled into a family that transformers has. The nearest, "
            f"{nearest.model_type}, has no place for {', '.join(misfits)}. Export it without "
            "unrolling."
        )
    return plain


def _by_pass(config: ModelConfig, loops: int) -> dict[str, tuple]:
    """The settings that have a value for each distinct layer, with one for each pass."""
    layers, coda = list(range(config.prelude)), int(config.block_passes(1)) - config.coda
    for first in range(config.prelude, coda, config.blocks):
        layers += [*range(first, first + config.blocks)] * loops
    layers += range(coda, coda + config.coda)
    of_layer = {"windows": window_of, "rotary_bases": rotary_base_of}
    given = (key for key in of_layer if getattr(config, key))
    return {key: tuple(of_layer[key](config, layer) for layer in layers) for key in given}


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
    plan = Plan.fixed(loops)
    for group in model.groups:
        cell = prepared(group, plan)
        for slot in range(loops):
            tick = jax.tree.map(operator.itemgetter(slot), ticks_of(plan))
            for block in cell.blocks:
                layer = _merged(at_iteration(block, slot + 1))
                if (routers := layer.pop("ffn.routers.kernel", None)) is not None:
                    layer["ffn.router.kernel"] = routers[slot]
                yield _scaled(layer, block_scales(cell, block, tick) or (Scales(), Scales()))
    yield from map(_merged, model.coda)


def _scaled(layer: Arrays, scales: tuple[Scales, Scales]) -> Arrays:
    """With each layer's scales moved into its norm, and into its last matrix."""
    for (norm, last), (gain, gate) in zip(_LAYERS, jax.device_get(scales), strict=True):
        if np.ndim(gain):  # Such a norm has no weights of its own.
            layer |= {f"{norm}.gain": gain, f"{norm}.bias": np.zeros_like(gain)}
        if np.any(gate != 1):
            layer |= {key: x * gate for key, x in layer.items() if key.startswith(last)}
    return layer


def _merged(block: nnx.Module) -> Arrays:
    """With each adapter added to its matrix."""
    every = named_parameters(with_own_adapters(block))
    arrays = {n: np.asarray(x, jnp.float32) for n, x in every.items() if "lora_own." not in n}
    for layer in [name.removesuffix(".lora_a") for name in arrays if name.endswith(".lora_a")]:
        change = arrays.pop(f"{layer}.lora_a") @ arrays.pop(f"{layer}.lora_b")
        arrays[f"{layer}.kernel"] = arrays[f"{layer}.kernel"] + change
    return arrays
