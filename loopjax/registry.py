"""Finds what the folders of `loopjax/families` offer, so that no other code need name one.

A folder may have these files, each with any of these tables:

    keys.py        KEYS, the `model.` keys that its mechanisms read
    cell.py        CELLS, BLOCKS, INJECTIONS, GATES and MECHANISMS
    checkpoint.py  CHECKPOINTS, the layouts of its released weights
    objective.py   OBJECTIVES

Its cell.py or its checkpoint.py must have EXAMPLES, the settings of tiny models for
tests/families/test_contract.py.
"""

import functools
import importlib
from pathlib import Path
from typing import Any

FAMILIES = Path(__file__).with_name("families")


@functools.cache
def registered(file: str, table: str) -> dict[str, Any]:
    """The entries of every family's `table`, by name, in the order of the folders' names."""
    entries: dict[str, Any] = {}
    for path in sorted(FAMILIES.glob(f"*/{file}.py")):
        module = importlib.import_module(f"loopjax.families.{path.parent.name}.{file}")
        offered = getattr(module, table, {})
        assert not offered.keys() & entries.keys(), f"{path} repeats a name in {table}."
        entries |= offered
    return entries


def shipped_objectives() -> dict[str, type]:
    """The trainer's own and the families'. A config asks them which of its keys they read."""
    general = importlib.import_module("loopjax.training.objectives").GENERAL
    return general | registered("objective", "OBJECTIVES")
