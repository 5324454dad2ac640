"""The settings of reuse-aware training."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt

from loopjax.errors import require
from loopjax.model.config import ModelConfig
from loopjax.settings import Loops, Settings, Share, Unread, keys_in


@dataclasses.dataclass(frozen=True)
class ReuseConfig(Settings):
    """Reuse-aware training, in which some positions stop early.

    Args:
        share, sequences: The chance that a position stops, within the share of sequences that have
            stops.
        kind: An exited position serves its last keys and values, as in generation. A frozen one
            runs its layers on its held state.
        at: A position stops after any loop but the last (`random`), when its prediction last
            changes (`arrival`), or when its top probability reaches a threshold that each sequence
            draws from 0 to 1 (`confidence`).
        start_step: Nothing stops before this step.
        jitter: Up to this many loops are added to each stop, at random.
        min_loops, max_loops: Bounds on the loop after which a position stops.
    """

    section = "reuse"

    share: Share = 0.0
    sequences: Share = 1.0
    kind: Literal["exit", "freeze"] = "exit"
    at: Literal["random", "arrival", "confidence"] = "random"
    start_step: NonNegativeInt = 0
    jitter: NonNegativeInt = 0
    min_loops: Loops = 1
    max_loops: Loops | None = None

    def check(self) -> None:
        require(
            self.max_loops is None or self.max_loops >= self.min_loops,
            f"reuse.max_loops must be at least reuse.min_loops={self.min_loops}.",
        )

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if not values["reuse.share"]:
            yield keys_in(values, "reuse", but=["share"]), "without reuse.share"
        elif values["reuse.sequences"] == 0:
            yield keys_in(values, "reuse", but=["sequences"]), "with reuse.sequences=0"

    def check_model(self, model: ModelConfig | None) -> None:
        if not self.share:
            return
        require(
            model,
            "reuse.share needs loopjax's own transformer. In your own network, use loopjax.Freeze.",
        )
        require(
            not (model and model.reads_schedule),
            "reuse.share prepares a model for tokens that exit early, but no token can exit "
            "early in a model whose steps depend on its total number of loops. Set reuse.share "
            "to 0. To train the model to work with fewer loops, choose an objective.kind that "
            "does so.",
        )
        require(
            not (model and model.halts_by_row),
            "reuse.share has no use in a model whose positions all leave the loop together. Set "
            "it to 0.",
        )
        require(
            self.at == "random" or (model and model.shares_prefix),
            f"reuse.at='{self.at}' needs a prediction after each loop, but this model predicts "
            "only at the end of its last loop. Set reuse.at='random'.",
        )
