"""Lays windows out in rows of one width, storing once the start that neighbours share.

A row is a prefix tree in depth-first order. A token's descendants follow it without a gap, so one
number for each token says who may attend to it. Sorted windows put a question's choices side by
side, and also the questions that open with the same examples.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int, Shaped

from loopjax.evaluation.windows import Ids, Window


class Row:
    def __init__(self, width: int) -> None:
        self.inputs, self.positions = np.zeros((2, width), np.int32)
        # Column j is seen from columns j to ends[j] - 1. Padding sees only itself.
        self.ends = np.arange(1, width + 1, dtype=np.int32)
        # Each (column, target) to score has a slot, and each window lists its slots.
        self.slots: dict[tuple[int, int], int] = {}
        self.windows: dict[int, list[int]] = {}
        self.columns: dict[int, Int[np.ndarray, " _inputs"]] = {}
        self._used = 0
        # A model with prefix visibility has a row to a window, and reads its context as a prefix.
        self._prefix = 0
        self._branch: Int[np.ndarray, " _depth"] = np.zeros(0, np.intp)

    def add(self, index: int, window: Window) -> bool:
        """False, with nothing changed, if the window does not fit."""
        inputs, width = window.tokens[:-1], len(self.inputs)
        shared = _common_length(inputs, self.inputs[self._branch])
        end = self._used + len(inputs) - shared
        if end > width or len(self.slots) + window.scored > width:
            return False
        new = np.arange(self._used, end)
        self.inputs[new], self.positions[new] = inputs[shared:], np.arange(shared, len(inputs))
        columns = np.concatenate([self._branch[:shared], new])
        if len(new):
            self.ends[columns], self._branch, self._used = end, columns, end
        scored = slice(-window.scored, None)
        pairs = zip(columns[scored].tolist(), window.tokens[scored].tolist(), strict=True)
        self.windows[index] = [self.slots.setdefault(pair, len(self.slots)) for pair in pairs]
        self.columns[index], self._prefix = columns, len(window.tokens) - window.scored
        return True

    @property
    def is_chain(self) -> bool:
        """Whether the causal mask alone is right for this row."""
        return len(self._branch) == self._used

    def arrays(self) -> dict[str, Shaped[np.ndarray, "*width"]]:
        pairs = np.zeros((len(self.inputs), 2), np.int32)
        pairs[: len(self.slots)] = np.reshape(list(self.slots), (-1, 2))
        layout = {"inputs": self.inputs, "positions": self.positions, "ends": self.ends}
        layout["prefix"] = np.array(self._prefix, np.int32)
        live = np.arange(len(self.inputs)) < self._used
        return layout | {"live": live, "columns": pairs[:, 0], "targets": pairs[:, 1]}


def pack(windows: Sequence[Window], width: int, share: bool) -> Iterator[Row]:
    """Rows that hold every window. Without `share`, each has a row to itself."""
    row = Row(width)
    for index in sorted(range(len(windows)), key=lambda index: windows[index].tokens.tobytes()):
        if (row.windows and not share) or not row.add(index, windows[index]):
            yield row
            row = Row(width)
            row.add(index, windows[index])
    yield row


def _common_length(a: Ids, b: Ids) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size
