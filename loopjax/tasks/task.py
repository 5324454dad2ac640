"""What the trainer asks of a source of examples."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.settings import Settings, Unread, keys_in

if TYPE_CHECKING:  # Reading text needs no JAX.
    from loopjax.model.network import Network

Batch = Mapping[str, Any]
# Arrays with a row for each example.
Rows = dict[str, np.ndarray]
BATCHES_AHEAD = 3


def require_rows(batch: Batch, size: int) -> None:
    for name, value in batch.items():
        require(
            np.ndim(value) == 0 or len(value) == size,
            f"The task's '{name}' has shape {np.shape(value)}, but train.batch_size is {size}.",
        )


def padded(rows: Rows, size: int) -> Rows:
    """Rows that only fill a batch up to `size` are zeros, so they have no weight."""
    return {
        name: np.concatenate([x, np.zeros((size - len(x), *x.shape[1:]), x.dtype)])
        for name, x in rows.items()
    }


def batches_of(rows: Rows, size: int) -> Iterator[Rows]:
    for start in range(0, len(rows["inputs"]), size):
        yield padded({name: x[start : start + size] for name, x in rows.items()}, size)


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
    tokenizer: Tokenizer | None = None
    # For ARC, which task each identifier stands for.
    arc_tasks: Any = None
    # Whether a diagnosis counts an example as right only if all its scored positions are.
    scored_whole: bool = False
    # Whether batches are made early, on another thread. Then `batch` must not use JAX.
    works_ahead: ClassVar[bool] = False

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        # As `Settings.unread`: the config's keys that have no effect beside this task.
        yield ["train.length"], "unless task.kind is 'text' or 'answers'"
        # `Task` itself is asked about a task that a function makes, which may be of any class.
        if cls is not Task and cls.validation_batches is Task.validation_batches:
            reason = "on a task that holds no examples out for validation"
            yield ["train.validate_loops"], reason
            if not values["eval.tasks"]:
                yield ["train.validate_every", "train.keep_best"], reason
        if callable(values["task.kind"]):
            keys = [*keys_in(values, "data", but=["tokenizer"]), "train.needs_data"]
            yield keys, "on a task of your own, which reads its own data"

    def batch(self, step: int) -> Batch:
        """Batch number `step`, from 0. It must depend on nothing but the seed, step and stage."""
        raise NotImplementedError

    def batches(self, start: int) -> Iterator[Batch]:
        if self.works_ahead:
            return _made_ahead(self, start)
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
            "A learning-rate search needs a task that holds examples out.",
        )
        raise UserError(
            "A learning-rate search needs its own validation examples, separate from those used "
            f"for training and for the report, and {type(self).__name__} has none. Give it a "
            "method validate_apart(self) that switches validation_batches to such a set, or "
            "leave rate_factors empty to skip the search."
        )

    def advance(self, step: int, model: Callable[[], "Network"]) -> None:
        """Called with the count of finished steps and a function that gives the current model."""


def _made_ahead(task: Task, step: int) -> Iterator[Batch]:
    """Those that were made for a stage that has since ended are made again."""
    pool = ThreadPoolExecutor(1)
    try:
        while True:
            # A stage's first batch is made here, so that what it caches is kept on the task.
            stage, first = task.stage, task.batch(step)
            frozen = copy.copy(task)  # Its stage cannot change under a batch that is under way.
            steps = range(step + 1, step + 1 + BATCHES_AHEAD)
            yield first
            coming = collections.deque(pool.submit(frozen.batch, later) for later in steps)
            step += 1
            while task.stage == stage:
                coming.append(pool.submit(frozen.batch, step + BATCHES_AHEAD))
                yield coming.popleft().result()
                step += 1
            for stale in coming:
                stale.cancel()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class ShippedTask(Task, Settings):
    """A dataclass whose fields are the keys under `task.`."""

    section = "task"
    works_ahead = True
    # The keys under `data.` that it reads.
    data_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if isinstance(kind := values["task.kind"], str):
            why = "as it is for text" if cls.data_keys else "which makes its own examples"
            reason = f"on task.kind={kind!r}, {why}"
            yield keys_in(values, "data", but=cls.data_keys), reason
            if not cls.data_keys:
                yield ["train.needs_data"], reason
