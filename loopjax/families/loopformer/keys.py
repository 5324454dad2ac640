"""The config keys of modulation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat

from loopjax.settings import Settings, Unread

# The patterns of the names of its weights.
PARAMETERS = ("*.modulation.*", "*_embedding.*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModulationKeys(Settings):
    """Modulation.

    Args:
        modulation: Scales and gates each looped block by its time and step size, as in LoopFormer,
            or by the index of its iteration.
        modulation_init: With `zero`, a modulated block starts as the identity.
        modulation_scale: Multiplies the time, size or index before its sinusoids.
    """

    modulation: Literal["none", "time_and_step", "iteration"] = "none"
    modulation_init: Literal["normal", "zero"] = "normal"
    modulation_scale: NonNegativeFloat = 1.0

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["model.modulation"] == "none":
            yield ["model.modulation_init", "model.modulation_scale"], "without model.modulation"
            patterns = {str(rate).partition("=")[0] for rate in values.get("optimizer.rates") or ()}
            if patterns == set(PARAMETERS):
                yield ["optimizer.rates"], "without model.modulation, whose weights it names"


KEYS = {"modulation": ModulationKeys}
