"""What the trainer asks of a source of examples."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from loopjax.errors import UserError, require

Batch = Mapping[str, Any]


def require_rows(batch: Batch, size: int) -> None:
    for name, value in batch.items():
        require(
            np.ndim(value) == 0 or len(value) == size,
            f"The task's '{name}' has shape {np.shape(value)}, but train.batch_size is {size}.",
        )


class Task:
    """Subclass this and write `batch`. It is built as `MyTask(batch_size=, seed=, **options)`.

    A batch has `inputs`, `targets` and `weights`, each with one row an example. A scalar `loops`
    in it replaces the model's trained depth for that step, and may not exceed it. A boolean
    `has_answer`, shaped as `weights`, marks the only positions that `reuse` and `diagnose` stop.
    """

    # A curriculum's position. It is saved with each checkpoint and restored before `batch`.
    stage: int = 0
    # Identifies the data, so that a run is not resumed on other data.
    fingerprint: str = ""
    # Identifies the validation data, so that scores on other data are not compared.
    valid_fingerprint: str = ""
    # Identifies the files that it reads, whatever the seed, so that a study's seeds can be pooled.
    files_fingerprint: str = ""
    tokenizer: Any = None
    # For ARC, which task each identifier stands for.
    arc_tasks: Any = None
    # Whether a diagnosis counts an example as right only if all its scored positions are.
    scored_whole: bool = False

    def batch(self, step: int) -> Batch:
        """Batch number `step`, from 0. It must depend on nothing but the seed, step and stage."""
        raise NotImplementedError

    def batches(self, start: int) -> Iterator[Batch]:
        return map(self.batch, itertools.count(start))

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        return ()

    def diagnosis_batches(self, batch_size: int) -> Iterable[Batch]:
        """What `loopjax.diagnose` reads."""
        return self.validation_batches(batch_size)

    def validate_apart(self) -> None:
        """From now on, validates on examples that are neither trained on nor usually held out."""
        require(
            type(self).validation_batches is not Task.validation_batches,
            "A search over the rate needs a task that holds examples out.",
        )
        raise UserError(
            f"A search over the rate must not choose by the examples that are reported, and "
            f"{type(self).__name__} has no others. Give it a method validate_apart(self), after "
            "which validation_batches gives examples that are neither trained on nor usually held "
            "out. Or leave rate_factors empty."
        )

    def advance(self, step: int, model: Any) -> None:
        """Called with the count of finished steps and a function that gives the current model."""
