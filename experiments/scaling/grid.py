"""The models of the scaling study: their keys, their weights and their FLOPs."""

from typing import Any

from ml_collections import ConfigDict

from loopjax.config import override
from loopjax.config.run import parse_config
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.model.token_flops import block_weights, training_flops


def _model(config: ConfigDict) -> ModelConfig:
    if (model := parse_config(config).transformer) is None:
        raise UserError("This study varies the transformer's width, so it takes no model.kind.")
    return model


def at_width(width: int, config: ConfigDict) -> dict[str, Any]:
    """Heads keep their size and the feed-forward layer its ratio, as the rules assume."""
    model = _model(config)
    require(
        width % model.head_width == 0,
        f"A width of {width} is no multiple of the size of a head, {model.head_width}.",
    )
    return {
        "model.width": width,
        "model.heads": width // model.head_width,
        "model.ffn_width": model.hidden_width * width // model.width,
    }


def shaped(width: int, loops: int, config: ConfigDict) -> dict[str, Any]:
    return at_width(width, config) | {"model.loops": loops}


def costs(config: ConfigDict, width: int, loops: int, vocab_size: int) -> tuple[int, int, float]:
    """The blocks' weights outside the loop and inside it, and the FLOPs to train on one token."""
    model = _model(override(config, shaped(width, loops, config))).changed(vocab_size=vocab_size)
    once, looped = model.prelude + model.coda, model.groups * model.blocks
    flops = training_flops(model, config.train.length or model.context, loops)
    return once * block_weights(model), looped * block_weights(model), flops
