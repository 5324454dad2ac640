"""Regroups a plain transformer's layers as a prelude, a loop and a coda, and folds the loop."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float
from tqdm import tqdm

from loopjax.config.init import InitConfig
from loopjax.errors import require
from loopjax.layers.parameters import Parameters
from loopjax.model.config import ModelConfig, plain_loop

PARTS = ("prelude", "groups.0.blocks", "coda")


class Layers(NamedTuple):
    """The source's layers that go to each part, counted from 0."""

    prelude: range
    loop: range
    coda: range


def _block_names(config: ModelConfig) -> list[str]:
    counts = zip(PARTS, (config.prelude, config.blocks, config.coda), strict=True)
    return [f"{part}.{index}" for part, count in counts for index in range(count)]


def _layers(source: ModelConfig, init: InitConfig) -> Layers:
    plain = plain_loop() | {"cell": None, "lora_rank": 0}
    looped = [f"{key}={vars(source)[key]!r}" for key in plain if vars(source)[key] != plain[key]]
    require(
        not looped,
        f"init.{'loop_layers' if init.loop_layers else 'fold'} needs a plain transformer, and "
        f"init.source has {', '.join(looped)}. To train it at another depth, set init.loops alone. "
        "To regroup it, first export it with --unroll.",
    )
    require(
        len(set(source.windows)) < 2 and len(set(source.rotary_bases)) < 2,
        "The layers of init.source differ in their windows or rotary bases, so they cannot be "
        "regrouped or folded. To train it at another depth, set init.loops alone.",
    )
    count = len(_block_names(source))
    first, last = init.loop_layers or (0, count - 1)
    require(
        0 <= first <= last < count,
        f"init.loop_layers=({first}, {last}) is not a range (first, last) of the model's layers, "
        f"which are 0 to {count - 1}.",
    )
    kept = {}
    for key, room in (("prelude", first), ("coda", count - 1 - last)):
        kept[key] = room if getattr(init, key) is None else getattr(init, key)
        require(
            kept[key] <= room,
            f"init.{key}={kept[key]} is more than the {room} layers on that side of the loop.",
        )
    loop = range(first, last + 1)
    require(
        len(loop) % (init.fold or 1) == 0,
        f"init.fold={init.fold} does not divide the {len(loop)} layers {first} to {last}. "
        "Choose another, or another range in init.loop_layers.",
    )
    return Layers(range(kept["prelude"]), loop, range(count - kept["coda"], count))


def regrouped_settings(source: ModelConfig, init: InitConfig) -> ModelConfig:
    prelude, loop, coda = map(len, _layers(source, init))
    stacks: dict[str, Any] = {"prelude": prelude, "blocks": loop // (init.fold or 1), "coda": coda}
    if init.rank:
        stacks |= {"lora_rank": init.rank, "lora_loops": init.fold, "lora_blocks": "loop"}
    return source.changed(**stacks)


def regrouped_parameters(
    old: Parameters, source: ModelConfig, init: InitConfig, fresh: Mapping[str, Array]
) -> Parameters:
    """The source's weights under their new names. Adapters among `fresh` get what folding lost."""
    layers, names = _layers(source, init), _block_names(source)
    keys = [name.removeprefix(f"{names[0]}.") for name in old if name.startswith(f"{names[0]}.")]
    new = {name: value for name, value in old.items() if not name.startswith(PARTS)}
    for part, own in zip(PARTS, layers, strict=True):
        blocks = len(own) // (init.fold or 1) if own is layers.loop else len(own)
        places = list(itertools.product(range(blocks), keys))
        for block, key in tqdm(places, "Converting", leave=False, disable=None, delay=1):
            values, name = [old[f"{names[layer]}.{key}"] for layer in own], f"{part}.{block}.{key}"
            new[name] = _shared(values, block, blocks, init.fold_by)
            if init.rank and own is layers.loop:
                lost = jnp.stack(values[block::blocks]) - new[name]
                new |= _adapters(f"{part}.{block}", key, lost, fresh)
    return new


def _shared(values: list[Array], block: int, blocks: int, by: str) -> Array:
    if blocks == len(values) or by == "lowest":
        return values[block]
    if by == "stride":  # Evenly spaced, from the first to the last.
        return values[round(block * (len(values) - 1) / max(1, blocks - 1))]
    return jnp.stack(values[block::blocks]).mean(0)


def _adapters(
    block: str, key: str, lost: Float[Array, "loops *shape"], fresh: Mapping[str, Array]
) -> Parameters:
    """The best of their rank, by a truncated SVD (Bae et al. 2024)."""
    (layer, _, kind), own = f"{block}.{key}".rpartition("."), f"{block}.lora_own.{key}"
    for offset in (f"{layer}.lora_{kind}", f"{own}.lora_offset"):
        if offset in fresh:
            return {offset: lost}
    holder = layer if kind == "kernel" and f"{layer}.lora_a" in fresh else own
    if (drawn := fresh.get(f"{holder}.lora_a")) is None:
        return {}
    *stack, inputs, rank = drawn.shape
    lost = lost.reshape(*stack, inputs, -1)
    if rank == min(lost.shape[-2:]):  # Nothing is cut, and an SVD would only add rounding.
        eyes = jnp.broadcast_to(jnp.eye(rank), (*stack, rank, rank))
        a, b = (eyes, lost) if rank == inputs else (lost, eyes)
    else:
        left, sizes, right = jnp.linalg.svd(lost, full_matrices=False)
        a = jnp.where(sizes[..., :1, None] == 0, drawn, left[..., :rank])
        b = sizes[..., :rank, None] * right[..., :rank, :]
    return {f"{holder}.lora_a": a, f"{holder}.lora_b": b}
