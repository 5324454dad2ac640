"""Regroups a plain transformer's layers as a prelude, a loop and a coda."""

import dataclasses
import re

from loopjax.errors import require
from loopjax.model.config import PLAIN, ModelConfig


def with_loop(config: ModelConfig, first: int, last: int) -> ModelConfig:
    """Layers `first` to `last`, both included and counted from 0, as the loop."""
    plain = PLAIN | {"cell": None}
    looped = [f"{key}={vars(config)[key]!r}" for key in plain if vars(config)[key] != plain[key]]
    require(
        not looped,
        f"init.loop_layers needs a plain transformer, and init.source has {', '.join(looped)}. "
        "To train it at another depth, set init.loops alone.",
    )
    layers = len(_layers(config))
    require(
        0 <= first <= last < layers,
        f"init.loop_layers=({first}, {last}) is not a range (first, last) of the model's layers, "
        f"which are 0 to {layers - 1}.",
    )
    return dataclasses.replace(
        config, prelude=first, blocks=last - first + 1, coda=layers - 1 - last
    )


def former_name(name: str, before: ModelConfig, after: ModelConfig) -> str:
    """What the parameter `name` of `after` was called before `with_loop`."""
    former = dict(zip(_layers(after), _layers(before), strict=True))
    return re.sub(r"^(prelude|groups\.0\.blocks|coda)\.\d+", lambda layer: former[layer[0]], name)


def _layers(config: ModelConfig) -> list[str]:
    parts = (("prelude", config.prelude), ("groups.0.blocks", config.blocks), ("coda", config.coda))
    return [f"{part}.{index}" for part, count in parts for index in range(count)]
