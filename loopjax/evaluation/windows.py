"""Text as windows of tokens that fit a model, cut where lm-evaluation-harness cuts them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation.benchmarks import Request
from loopjax.generation.arguments import require_unicode

Ids = Int[np.ndarray, " _tokens"]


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
    return _rolled(window, length, length if window.scored <= length else -(-length // 2))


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
