"""Rates under which the best learning rate carries across widths (Yang et al. 2022, muP).

An update should change each layer's output as much in a wide model as in a narrow one. Adam's
updates are nearly of rank one, so their effect grows with the width. Muon's are orthogonal and have
the same size for each entry, so theirs grows with its square root.
"""

from collections.abc import Collection, Mapping
from typing import Any

import optax

from loopjax.config.optimizer import OptimizerConfig
from loopjax.errors import UserError, require
from loopjax.layers.declarations import declarations
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer

ORTHOGONAL, ADAPTIVE = ("muon", "normuon"), ("adamw", "adam", "adam_atan2")


def width_multipliers(
    config: OptimizerConfig, network: Network, trained: Collection[str], hidden: Collection[str]
) -> dict[str, float]:
    """Embeddings and vectors keep their rate. `hidden` has the matrices that Muon would take."""
    if config.base_width is None:
        return {}
    if not isinstance(network, LoopedTransformer):
        raise UserError(
            "optimizer.base_width needs loopjax's own transformer, whose width is known."
        )
    require(
        config.kind in (*ORTHOGONAL, *ADAPTIVE),
        f"optimizer.base_width has rules for {', '.join((*ORTHOGONAL, *ADAPTIVE))}, and none for "
        f"{config.name}.",
    )
    require(
        not network.config.tie_head and network.config.init_std is None,
        "optimizer.base_width needs model.tie_head=False, as the head's learning rate falls with "
        "the width and the embedding's does not. It also needs model.init_std=None, so that the "
        "initial weights shrink with the width.",
    )
    ratio, multipliers = config.base_width / network.config.width, {}
    for name, declared in declarations(network).items():
        if name in trained and (name in hidden or declared.role in ("matrix", "readout")):
            is_orthogonal = name in hidden and config.kind in ORTHOGONAL
            multipliers[name] = ratio**0.5 if is_orthogonal else ratio
    return multipliers


def scaled_for_width(
    optimizer: optax.GradientTransformation, multipliers: Mapping[str, float]
) -> optax.GradientTransformation:
    """The weights decay as fast at any width, so that decay does not follow these multipliers."""
    if not multipliers:
        return optimizer

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        # These optimizers read the weights only to decay them.
        larger = {name: x / multipliers.get(name, 1) for name, x in parameters.items()}
        updates, state = optimizer.update(gradients, state, larger)
        return {name: x * multipliers.get(name, 1) for name, x in updates.items()}, state

    return optax.GradientTransformation(optimizer.init, update)
