"""Shared weights make like updates, whose sum grows with the loops and not with their root."""

import math
from typing import Any

from loopjax.layers.scope import Scales
from loopjax.model.mechanism import Holder, Mechanism
from loopjax.recurrence.loop import Tick


class ScaledUpdates(Mechanism):
    description = "the scale of the updates (model.residual_scaling)"
    unrolls = sizes_updates = True

    def scales(self, cell: Holder, block: Any, tick: Tick) -> tuple[Scales, Scales]:
        config = cell.config
        layers = config.groups * config.blocks
        scales = Scales(update=config.residual_scaling / (config.loops * math.sqrt(layers)))
        return scales, scales


MECHANISMS = {"residual_scaling": ScaledUpdates()}
EXAMPLES = {"scaled_updates": {"residual_scaling": 0.5}}
