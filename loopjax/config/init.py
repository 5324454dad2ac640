"""The model that a run starts from, and how its layers are regrouped."""

import dataclasses
from typing import Literal

from loopjax.errors import require
from loopjax.settings import Settings


@dataclasses.dataclass(frozen=True)
class InitConfig(Settings):
    """`loop_layers=(first, last)` makes those of a plain model a loop. docs/convert.md has more."""

    section = "init"

    source: str = ""
    loop_layers: tuple[int, ...] = ()
    loops: int | None = None
    # A new exit gate, in place of any that the source has.
    gate: Literal["linear", "mlp"] | None = None
    # How many of the first and of the last layers stay. None: all that lie outside the loop.
    prelude: int | None = None
    coda: int | None = None
    # The loop's layers become a stack that runs this many times, with adapters of `rank`.
    fold: int | None = None
    fold_by: Literal["mean", "stride", "lowest"] = "mean"
    rank: int = 0

    def check(self) -> None:
        self.at_least(1, "loops")
        self.at_least(2, "fold")
        self.at_least(0, "prelude", "coda", "rank")
        require(len(self.loop_layers) in (0, 2), "init.loop_layers must be (first, last).")
        for keys, needed in (
            (("prelude", "coda"), "loop_layers"),
            (("fold_by", "rank"), "fold"),
            (self.changes, "source"),
        ):
            given = [f"init.{key}" for key in keys if key in self.changes]
            require(
                getattr(self, needed) or not given,
                f"Without init.{needed}, {' and '.join(given)} would have no effect.",
            )

    @property
    def changes(self) -> list[str]:
        """The keys that are set, other than the source."""
        fields = dataclasses.fields(self)[1:]
        return [field.name for field in fields if getattr(self, field.name) != field.default]

    @property
    def regroups(self) -> bool:
        return bool(self.loop_layers or self.fold)
