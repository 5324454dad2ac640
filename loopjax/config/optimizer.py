"""The optimizer's settings."""

import dataclasses
from typing import Literal

from loopjax.errors import require
from loopjax.settings import Settings


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    section = "optimizer"

    kind: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 1e-3
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: int = 100
    decay_share: float = 0.2
    final_share: float = 0.1
    b1: float = 0.9
    b2: float = 0.95
    eps: float = 1e-8
    muon_momentum: float = 0.95
    weight_decay: float = 0.1
    clip: float | None = 1.0
    frozen: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    # Adam moves a value by about the rate at each step, which is slow for one that starts at -7.
    step_scale_boost: float = 1.0

    def check(self) -> None:
        self.at_least(0, "learning_rate", "warmup_steps", "eps", "weight_decay", "step_scale_boost")
        for name in ("decay_share", "final_share", "b1", "b2", "muon_momentum"):
            require(0 <= getattr(self, name) <= 1, f"optimizer.{name} must lie in [0, 1].")
        require(self.clip is None or self.clip > 0, "optimizer.clip must be positive, or None.")
