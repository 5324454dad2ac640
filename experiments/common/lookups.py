"""How often a model names the state that follows a chain of lookups, by the chain's length."""

from collections.abc import Sequence

import numpy as np

from loopjax.analysis.diagnosis.passes import Passes
from loopjax.config.run import parse_config
from loopjax.generation.policy import Policy
from loopjax.model.network import Batch
from loopjax.report.results import Row
from loopjax.studies.definition import Run


def accuracy_rows(passes: Passes, policy: Policy, batches: Sequence[Batch], run: Run) -> list[Row]:
    """None on another task. A hard token takes at least `measure.hard_lookups` lookups."""
    if run.config.task.kind != "lookups":
        return []
    task = parse_config(run.config).make_task()
    right = np.concatenate([passes.under(batch, policy)[0].right for batch in batches])
    # Rows that only fill a batch have no weight.
    lookups = np.concatenate([task.lookups(batch) * (batch["weights"] > 0) for batch in batches])
    rows: list[Row] = [
        {"metric": "accuracy_by_lookups", "value": right[lookups == count].mean(), "lookups": count}
        for count in np.unique(lookups[lookups > 0])
    ]
    if (hard := lookups >= run.options.hard_lookups).any():
        rows.append({"metric": "hard_accuracy", "value": right[hard].mean()})
        rows.append({"metric": "guess_accuracy", "value": 1 / task.states})
    return rows
