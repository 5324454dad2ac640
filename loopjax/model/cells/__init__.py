"""The papers' mechanisms, a file for each paper, and the cell that a config makes of them."""

import functools
from typing import Any

from loopjax.errors import require
from loopjax.families.huginn.cell import Injection
from loopjax.families.loopformer.cell import Modulated
from loopjax.families.memory.cell import Recall, Router, StepScales
from loopjax.families.ouro.cell import ExitGate, LoopNorm
from loopjax.families.parcae.cell import Decay
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig


def cell_class(config: ModelConfig) -> type[Cell]:
    """`model.cell`, or else the plain cell, inside each mechanism that the config asks for."""
    base: Any = config.cell_type or Cell
    require(
        isinstance(base, type) and issubclass(base, Cell),
        f"model.cell must be a subclass of loopjax.Cell, not {base!r}.",
    )
    # Weights are drawn from the last of these to the first.
    asked = {
        LoopNorm: config.loop_norm,
        ExitGate: config.gate in ("linear", "mlp"),
        Router: config.gate == "router",
        StepScales: config.step_scale is not None,
        Recall: config.local_slots or config.global_slots,
        Modulated: config.modulation != "none",
        Injection: config.injection in ("add", "adapter"),
        Decay: config.injection == "decay",
    }
    require(
        config.gate == "none" or not base.has_gate(),
        f"{base.__name__} has a gate of its own. Set model.gate to 'none'.",
    )
    return _joined((*(mechanism for mechanism, wanted in asked.items() if wanted), base))


@functools.cache
def _joined(classes: tuple[type, ...]) -> type[Cell]:
    def reduce(cell: Cell) -> tuple:  # Pickle could not find this class by its name.
        return _blank, (classes,), cell.__getstate__()

    if len(classes) == 1:
        return classes[0]
    return type(classes[-1].__name__, classes, {"__reduce__": reduce})


def _blank(classes: tuple[type, ...]) -> Cell:
    return object.__new__(_joined(classes))
