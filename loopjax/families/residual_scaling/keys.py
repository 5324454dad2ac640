"""The config key of residual scaling."""

import dataclasses

from pydantic import PositiveFloat

from loopjax.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalingKeys(Settings):
    """Residual scaling.

    Args:
        residual_scaling: Each update of a looped block is multiplied by this over loops x
            sqrt(layers), where `loops` is the trained depth. The best learning rate then changes
            little with the depth.
    """

    residual_scaling: PositiveFloat | None = None


KEYS = {"residual_scaling": ScalingKeys}
