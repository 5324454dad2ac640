"""Token arrays joined end to end without a copy, and the batches that are cut from them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from jaxtyping import Int

from loopjax.data.store import StoredTokens

# A start and a stop.
Span = tuple[int, int]


class TokenStream:
    def __init__(self, arrays: Sequence[StoredTokens]) -> None:
        self.arrays = [array for array in arrays if len(array)]
        self._starts = list(accumulate(map(len, self.arrays), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def slice(self, start: int, stop: int) -> "TokenStream":
        return TokenStream(list(self._views(start, stop)))

    def take(self, spans: Iterable[Span]) -> "TokenStream":
        return TokenStream([view for span in spans for view in self._views(*span)])

    def read(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        parts = list(map(np.asarray, self._views(start, stop)))
        return np.concatenate(parts or [np.zeros(0)], dtype=np.int32, casting="unsafe")

    def _views(self, start: int, stop: int) -> Iterator[StoredTokens]:
        for index in range(bisect_right(self._starts, start) - 1, len(self.arrays)):
            offset = self._starts[index]
            if offset >= stop:
                return
            yield self.arrays[index][max(start - offset, 0) : stop - offset]


def size_of(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that touch joined, and none empty."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def without(spans: Iterable[Span], cuts: Sequence[Span]) -> list[Span]:
    """What `cuts`, which are in order and apart, leave of the spans."""
    left = []
    for start, stop in spans:
        index = bisect_right(cuts, start, key=lambda cut: cut[1])
        while index < len(cuts) and cuts[index][0] < stop:
            left.append((start, cuts[index][0]))
            start, index = cuts[index][1], index + 1
        left.append((start, stop))
    return [(start, stop) for start, stop in left if start < stop]


def with_starts(
    tokens: Int[np.ndarray, " tokens"], start: Sequence[int], end_of_text: int | None
) -> Int[np.ndarray, " more"]:
    """With the `start` tokens after each end-of-text that another document follows."""
    places = np.flatnonzero((tokens[:-1] == end_of_text) & (tokens[1:] != start[0])) + 1
    return np.insert(tokens, np.repeat(places, len(start)), np.tile(start, len(places)))


def document_layout(
    inputs: Int[np.ndarray, "batch length"],
    targets: Int[np.ndarray, "batch length"],
    end_of_text: int,
    start: int | None,
) -> dict[str, Int[np.ndarray, "batch length"]]:
    """A document opens with the input that predicts its first token, as a prompt does.

    That is its start token, or else the end of the document before.
    """
    opens = (inputs == start) | ((inputs == end_of_text) & (targets != start))
    opens[:, 0] = False
    columns = np.arange(inputs.shape[1], dtype=np.int32)
    opened_at = np.maximum.accumulate(np.where(opens, columns, 0), axis=1)
    return {"segments": np.cumsum(opens, axis=1, dtype=np.int32), "positions": columns - opened_at}


def common_length(first: Int[np.ndarray, " _a"], second: Int[np.ndarray, " _b"]) -> int:
    """Of the opening that both have."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
