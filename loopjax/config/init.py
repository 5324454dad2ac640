"""The model that a run starts from, and how its layers are regrouped."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from loopjax.errors import require
from loopjax.limits import MOST_BLOCKS
from loopjax.settings import Loops, Settings, Unread, keys_in


@dataclasses.dataclass(frozen=True)
class InitConfig(Settings):
    """The model that a run starts from, and how its layers become a loop.

    Args:
        source: Anything that `loopjax.load` reads.
        loop_layers: The first and the last layer of the loop, counted from 0. The layers around
            them become the prelude and the coda.
        loops: The depth. For a new loop it is 4 by default, or that of the fold.
        gate: A new exit gate, in place of any that the source has.
        prelude, coda: Keeps only the first or the last N layers outside the loop, and drops those
            between them and the loop.
        fold: The loop's layers, by default all of the model's, become a stack that has 1/N of them
            and runs N times.
        fold_by: A shared layer is the mean of those that it stands for, or one of evenly spaced
            layers (`stride`), or one of the `lowest`.
        rank: Each loop gets an adapter of this rank for each matrix, which starts as the truncated
            SVD of what the fold lost.
    """

    section = "init"

    source: str = ""
    loop_layers: tuple[int, ...] = ()
    loops: Loops | None = None
    gate: Literal["linear", "mlp"] | None = None
    prelude: NonNegativeInt | None = None
    coda: NonNegativeInt | None = None
    fold: Annotated[int | None, Field(ge=2, le=MOST_BLOCKS)] = None
    fold_by: Literal["mean", "stride", "lowest"] = "mean"
    rank: NonNegativeInt = 0

    def check(self) -> None:
        require(len(self.loop_layers) in (0, 2), "init.loop_layers must be (first, last).")

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if not values["init.loop_layers"]:
            yield ["init.prelude", "init.coda"], "without init.loop_layers"
        if not values["init.fold"]:
            yield ["init.fold_by", "init.rank"], "without init.fold"
        if not values["init.source"]:
            yield keys_in(values, "init", but=["source"]), "without init.source"

    @property
    def changes(self) -> list[str]:
        """The keys that are set, other than the source."""
        fields = dataclasses.fields(self)[1:]
        return [field.name for field in fields if getattr(self, field.name) != field.default]

    @property
    def regroups(self) -> bool:
        return bool(self.loop_layers or self.fold)
