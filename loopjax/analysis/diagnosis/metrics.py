"""Running sums of how a changed run compares with the full one, in constant memory."""

import math

import numpy as np
from jaxtyping import Float

from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction, judged

PerRow = Float[np.ndarray, " rows"]


class RunningMetrics:
    """The `cost` is the relative rise in loss on text, and the fall in accuracy on a task.

    A model that has solved its task has almost no loss, so there a ratio would mean nothing.
    """

    def __init__(self, is_text: bool) -> None:
        self._is_text = is_text
        self._weight = self._loss = self._right = self._depth = self._tokens = 0.0
        self.rows, self._harm, self._scale = 0, 0.0, 1e-30
        # Sums of the products of a row's harm and its scale, two at a time.
        self._moments = np.zeros((2, 2))

    def add(self, batch: Batch, own: Prediction, full: Prediction, depths: object = 0) -> None:
        def by_row(values: object) -> PerRow:
            weighted = np.where(batch["weights"] > 0, values, 0) * batch["weights"]  # type: ignore[call-overload]
            return weighted.reshape(len(weighted), -1).sum(1, dtype=np.float64)

        weight, loss, right = by_row(1), by_row(own.loss), by_row(judged(batch, own.right))
        self._weight += weight.sum()
        self._loss += loss.sum()
        self._right += right.sum()
        self._depth += float((batch["live"] * depths).sum())
        self._tokens += batch["live"].sum()
        scale = by_row(full.loss) if self._is_text else weight
        with np.errstate(invalid="ignore"):  # a state can overflow
            harm = loss - scale if self._is_text else by_row(judged(batch, full.right)) - right
            self._harm, self._scale = self._harm + harm.sum(), self._scale + scale.sum()
            self._moments += np.inner([harm, scale], [harm, scale])
        self.rows += int((weight > 0).sum())

    @property
    def loss(self) -> float:
        return float(self._loss / self._weight)

    @property
    def accuracy(self) -> float:
        return float(self._right / self._weight)

    @property
    def depth(self) -> float:
        return float(self._depth / self._tokens)

    @property
    def cost(self) -> float:
        return float(self._harm / self._scale)

    @property
    def error(self) -> float:
        """The standard error of `cost`, over rows."""
        residual = np.array([1, -self.cost])
        with np.errstate(invalid="ignore"):
            squares = residual @ self._moments @ residual * self.rows / max(1, self.rows - 1)
        return math.sqrt(max(squares, 0)) / float(self._scale)
