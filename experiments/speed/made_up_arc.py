"""Random tasks in ARC's format. A step's work depends on their number, and not on their grids."""

import json
from pathlib import Path

import numpy as np

# As in ARC-AGI-1's training split. Every view of every task has a vector in the model.
TASKS = 400


def write_tasks(folder: Path, count: int = TASKS) -> dict[str, str]:
    """Gives the override with which a config reads them."""
    folder.mkdir(exist_ok=True)
    for index, grids in enumerate(np.random.default_rng(0).integers(0, 10, (count, 3, 2, 4, 4))):
        *shown, test = ({"input": given, "output": answer} for given, answer in grids.tolist())
        (folder / f"{index:08x}.json").write_text(json.dumps({"train": shown, "test": [test]}))
    return {"data.train": str(folder)}
