"""Each method gives up the weights of a sixth of the source's layers, from about the same place."""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from loopjax.config import Condition
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.model.lora import adapter_weights
from loopjax.pretrained.loading import model_settings

SHARE_REMOVED = 1 / 6
# Of the stack's height. The first and the last layers are the ones least like their neighbours.
CENTRE = 0.6


def _source(config: ConfigDict) -> tuple[ModelConfig, int, int]:
    """Its settings, its layers, and how many of those are given up."""
    settings = model_settings(config.init.source)
    if not isinstance(settings, ModelConfig):
        raise UserError("init.source must be a plain transformer.")
    layers = int(settings.block_passes(1))
    require(layers >= 6, f"The study needs a source of at least 6 layers, and it has {layers}.")
    return settings, layers, round(SHARE_REMOVED * layers)


def _around_centre(layers: int, count: int) -> tuple[int, int]:
    first = min(max(0, round(CENTRE * layers - count / 2)), layers - count)
    return first, first + count - 1


def drop(config: ConfigDict) -> dict[str, Any]:
    _, layers, removed = _source(config)
    first, last = _around_centre(layers, removed)
    return {"init.loop_layers": (0, first - 1), "init.coda": layers - 1 - last, "init.loops": 1}


def fold(by: str, config: ConfigDict) -> dict[str, Any]:
    _, layers, removed = _source(config)
    return {
        "init.loop_layers": _around_centre(layers, 2 * removed),
        "init.fold": 2,
        "init.fold_by": by,
    }


def relax(more: int, config: ConfigDict) -> dict[str, Any]:
    """Folds `more` layers away, and spends their weights on adapters."""
    settings, layers, removed = _source(config)
    folded, width = 2 * (removed + more), settings.width
    heads = 2 * (settings.heads + settings.key_heads) * settings.head_width
    block = width * (heads + (3 if settings.ffn == "swiglu" else 2) * settings.hidden_width)
    each_rank = folded * adapter_weights(dataclasses.replace(settings, lora_rank=1))
    rank = max(1, more * block // each_rank)
    return {"init.loop_layers": _around_centre(layers, folded), "init.fold": 2, "init.rank": rank}


def retrofit(config: ConfigDict) -> dict[str, Any]:
    """Drops the same layers as `drop`, and runs as many of those that follow twice."""
    _, layers, removed = _source(config)
    first, last = _around_centre(layers, removed)
    return {
        "init.prelude": first,
        "init.loop_layers": (last + 1, min(last + removed, layers - 1)),
        "init.loops": 2,
        "model.injection": "adapter",
        "depth.ramp_steps": 3 * config.train.steps // 4,
    }


METHODS: dict[str, Condition] = {
    "original": {},
    "drop": drop,
    **{f"fold_{by}": functools.partial(fold, by) for by in ("mean", "stride", "lowest")},
    "relaxed": functools.partial(relax, 1),
    "relaxed_more": functools.partial(relax, 2),
    "retrofit": retrofit,
}
