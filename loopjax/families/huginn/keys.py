"""The config key of Huginn's adapter."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loopjax.settings import Settings, Unread


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterKeys(Settings):
    """The adapter that joins the loop's input to the state.

    Args:
        adapter_bias: Whether the adapter of `injection="adapter"` has a bias.
    """

    adapter_bias: bool = False

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["model.injection"] != "adapter" or values["model.cell"]:
            yield ["model.adapter_bias"], "unless model.injection is 'adapter'"


KEYS = {"adapter": AdapterKeys}
