"""Each method gives up the weights of a sixth of the source's layers, from the same place."""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from loopjax.config import Condition
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.model.token_flops import adapter_weights, block_weights
from loopjax.pretrained.loading import model_settings

SHARE_REMOVED = 1 / 6
# Where the layers that are given up end, as a share of the stack's height. Of the places that we
# tried on validation text, this is the one where dropping them hurts SmolLM2-135M least.
END = 0.63


def _source(config: ConfigDict) -> tuple[ModelConfig, int, int]:
    """Its settings, its layers, and how many of those are given up."""
    settings = model_settings(config.init.source)
    if not isinstance(settings, ModelConfig):
        raise UserError("init.source must be a plain transformer.")
    layers = int(settings.block_passes(1))
    require(layers >= 6, f"The study needs a source of at least 6 layers, and it has {layers}.")
    return settings, layers, round(SHARE_REMOVED * layers)


def _last(count: int, layers: int) -> tuple[int, int]:
    """The first and the last of the `count` layers that end at `END`."""
    first = max(0, round(END * layers) - count)
    return first, first + count - 1


def drop(config: ConfigDict) -> dict[str, Any]:
    _, layers, removed = _source(config)
    first, last = _last(removed, layers)
    return {"init.loop_layers": (0, first - 1), "init.coda": layers - 1 - last, "init.loops": 1}


def fold(by: str, config: ConfigDict) -> dict[str, Any]:
    _, layers, removed = _source(config)
    return {"init.loop_layers": _last(2 * removed, layers), "init.fold": 2, "init.fold_by": by}


def relax(more: int, config: ConfigDict) -> dict[str, Any]:
    """Folds `more` layers away, and spends their weights on adapters."""
    settings, layers, removed = _source(config)
    folded = 2 * (removed + more)
    each_rank = folded * adapter_weights(dataclasses.replace(settings, lora_rank=1))
    rank = max(1, more * block_weights(settings) // each_rank)
    return {"init.loop_layers": _last(folded, layers), "init.fold": 2, "init.rank": rank}


def retrofit(config: ConfigDict) -> dict[str, Any]:
    """Drops the same layers as `drop`, and runs as many of those before them twice."""
    _, layers, removed = _source(config)
    first, last = _last(2 * removed, layers)
    return {
        "init.loop_layers": (first, first + removed - 1),
        "init.coda": layers - 1 - last,
        "init.loops": 2,
        "model.injection": "adapter",
        "depth.ramp_steps": config.train.steps // 4,
        # The whole residual stream goes through it.
        "optimizer.rates": ("*.adapter.kernel=0.1",),
    }


def damped(config: ConfigDict) -> dict[str, Any]:
    """Drops the same layers, and repeats twice as many before them with a fifth of their step."""
    _, layers, removed = _source(config)
    first, last = _last(3 * removed, layers)
    return {
        "init.loop_layers": (first, last - removed),
        "init.coda": layers - 1 - last,
        "init.loops": 2,
        "model.step_scale": -1.5,
    }


METHODS: dict[str, Condition] = {
    "original": {},
    "drop": drop,
    **{f"fold_{by}": functools.partial(fold, by) for by in ("mean", "stride", "lowest")},
    "relaxed": functools.partial(relax, 1),
    "relaxed_more": functools.partial(relax, 2),
    "retrofit": retrofit,
    "damped": damped,
}
