"""Requests on their way to the decoder's rows: as arrays, and read ahead of need in groups."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from loopjax.generation.decoding import Prompts, prefill
from loopjax.generation.request import Request
from loopjax.generation.state import DecodeSettings, DecodeState, FirstState, RowSettings
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.placement import length_bucket

SHORTEST_PREFILL = 16
SMALLEST_CACHE = 64
# Prompts that wait for a row take at most this share of the memory of the rows' caches.
WAITING_SHARE = 0.25
# Prompts of one depth are looked for this many batches ahead.
LOOKAHEAD_BATCHES = 4


def cache_capacity(model: LoopedTransformer, length: int) -> int:
    return min(length_bucket(max(length, SMALLEST_CACHE)), model.config.context)


def prompt_width(requests: Sequence[Request], capacity: int) -> int:
    longest = max(len(request.prompt) for request in requests)
    return min(length_bucket(max(longest, SHORTEST_PREFILL)), capacity)


def as_prompts(
    settings: DecodeSettings, requests: Sequence[Request], rows: int, capacity: int
) -> Prompts:
    """Spare rows hold one token, with the first request's settings."""
    tokens = np.zeros((rows, prompt_width(requests, capacity)), np.int32)
    for row, request in enumerate(requests):
        tokens[row, : len(request.prompt)] = request.prompt
    own = [_row_settings(settings, request) for request in requests]
    own += [own[0]._replace(prompt_length=1)] * (rows - len(requests))  # type: ignore[arg-type]

    states = [request.first_state for request in requests] + [None] * (rows - len(requests))
    first, given = None, [state for state in states if state is not None]
    if given:
        filled = [given[0] if state is None else state for state in states]
        first = FirstState(_stacked(filled), _stacked([state is None for state in states]))
    return Prompts(tokens, _stacked(own), first)  # type: ignore[arg-type]


def _row_settings(settings: DecodeSettings, request: Request) -> RowSettings:
    options, is_stop = request.options, np.zeros(settings.model.config.vocab_size, bool)
    is_stop[options.stop_tokens] = True
    depth = options.depth.as_row(settings.max_loops, settings.readouts)
    values = len(request.prompt), request.key, options.sampling, is_stop, depth
    extras = options.warm_start, options.contrast, options.alternatives > 0
    return RowSettings(*values, *extras)  # type: ignore[arg-type]


def _stacked(rows: Sequence[PyTree]) -> PyTree:
    def stack(*values: ArrayLike) -> np.ndarray:
        array = np.stack(values)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(stack, *rows)


def read_prompts(
    settings: DecodeSettings, requests: Sequence[Request], rows: int, capacity: int
) -> DecodeState:
    """They have one depth."""
    depth, prompts = requests[0].options.depth, as_prompts(settings, requests, rows, capacity)
    return prefill(settings, prompts, depth.plan(settings.max_loops), depth.exit, capacity)


class Prefilled(NamedTuple):
    request: Request
    # Of those that were read together, and its own row among them.
    state: DecodeState
    row: int


def read_ahead(
    settings: DecodeSettings, waiting: deque[Request], rows: int, capacity: int, shards: int
) -> list[Prefilled]:
    """Takes the first of the `waiting`, and others of its depth that can be read with it."""
    near = itertools.islice(waiting, LOOKAHEAD_BATCHES * rows)
    alike = [each for each in near if each.options.depth == waiting[0].options.depth][:rows]
    fitting = max(1, int(WAITING_SHARE * rows * capacity / prompt_width(alike, capacity)) // shards)
    size = min(rows, shards << (fitting.bit_length() - 1))
    if 4 * len(alike) <= size:  # Two sizes are few to compile, and waste little.
        size = shards
    together = alike[:size]
    state = read_prompts(settings, together, size, prompt_width(together, capacity))
    for request in together:
        waiting.remove(request)
    return [Prefilled(request, state, row) for row, request in enumerate(together)]
