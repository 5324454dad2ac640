"""Text as windows of tokens, cut where lm-evaluation-harness cuts them, and packed into rows.

A row is a prefix tree in depth-first order, and so stores once the start that neighbours share. A
token's descendants follow it without a gap, so one number for each token says who may attend to
it. Sorted windows put a question's choices side by side, and also the questions that open with
the same examples.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from loopjax.data.stream import common_length
from loopjax.data.tokenizer import Ids, Tokenizer
from loopjax.evaluation.benchmarks import Request
from loopjax.generation.prompting import require_unicode


class Window(NamedTuple):
    """The last `scored` tokens are predicted. The very last is never an input."""

    tokens: Ids
    scored: int


def encode_requests(tokenizer: Tokenizer, requests: Sequence[Request]) -> list[Window]:
    """A continuation's tokens are those of the joined text, after as many as the context has.

    White space that ends a context goes to the continuation, where a word's token expects it.
    """
    contexts = list({request.context.rstrip() for request in requests})
    known = dict(zip(contexts, _encode(tokenizer, contexts), strict=True))
    joined = _encode(tokenizer, [request.context + request.continuation for request in requests])
    windows = []
    for request, whole in zip(requests, joined, strict=True):
        context = known[request.context.rstrip()] if request.context else whole[:0]
        continuation = whole[len(context) :]
        # With no context there is none to split from. Or it has merged into the context's end.
        if not (request.context and len(continuation)):
            [continuation] = _encode(tokenizer, [request.continuation], start=False)
        if not request.context and continuation[:1].tolist() == [tokenizer.first_token]:
            context, continuation = continuation[:1], continuation[1:]
        windows.append(_joined(tokenizer, context, continuation))
    return windows


def fitted(window: Window, length: int) -> list[Window]:
    """Cuts the context from the left. A continuation that is too long itself is scored in parts."""
    return _rolled(window, length, length if window.scored <= length else (length + 1) // 2)


def document_windows(
    tokenizer: Tokenizer, documents: Sequence[str], length: int, as_prompts: bool = False
) -> list[list[Window]]:
    """Each token is scored once. A document's last window reaches back for a full context.

    The harness reads documents `as_prompts`, and so scores a start token that the tokenizer adds.
    """
    for document in documents:
        require_unicode("text", document)
    encoded = (tokenizer.encode_prompts if as_prompts else tokenizer.encode_arrays)(documents)
    wholes = (_joined(tokenizer, ids[:0], ids) for ids in encoded)
    return [_rolled(whole, length, length) for whole in wholes]


def _joined(tokenizer: Tokenizer, context: Ids, continuation: Ids) -> Window:
    opening = context if len(context) else [tokenizer.first_token or 0]
    tokens = np.concatenate([opening, continuation], dtype=np.int32, casting="unsafe")
    return Window(tokens, len(continuation))


def _rolled(window: Window, length: int, stride: int) -> list[Window]:
    total, parts = len(window.tokens), []
    for start in range(total - window.scored, total, stride):
        end = min(start + stride, total)
        parts.append(Window(window.tokens[max(0, end - length - 1) : end], end - start))
    return parts


def _encode(tokenizer: Tokenizer, texts: Sequence[str], start: bool = True) -> list[Ids]:
    for text in texts:
        require_unicode("text", text)
    return tokenizer.encode_prompts(texts, start)


class PackedRow:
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
        shared = common_length(inputs, self.inputs[self._branch])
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


def pack(windows: Sequence[Window], width: int, share: bool) -> Iterator[PackedRow]:
    """Rows that hold every window. Without `share`, each has a row to itself."""
    row = PackedRow(width)
    for index in sorted(range(len(windows)), key=lambda index: windows[index].tokens.tobytes()):
        if (row.windows and not share) or not row.add(index, windows[index]):
            yield row
            row = PackedRow(width)
            row.add(index, windows[index])
    yield row
