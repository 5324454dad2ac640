"""The config key that gives each iteration a router."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loopjax.layers.expert_keys import NO_EXPERTS
from loopjax.settings import Settings, Unread


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterKeys(Settings):
    """Routers for each iteration.

    Args:
        loop_routers: Whether each iteration chooses experts by a router of its own. The model then
            runs no deeper than `loops`.
    """

    loop_routers: bool = False

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if not values["model.experts"]:
            yield ["model.loop_routers"], NO_EXPERTS


KEYS = {"loom": RouterKeys}
