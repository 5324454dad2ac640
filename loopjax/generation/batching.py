"""Keeps the decoder's rows busy: a row that has finished takes the next prompt that is waiting."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt32

from loopjax.device_memory import held_bytes, require_memory
from loopjax.errors import UserError
from loopjax.generation.decoding import admit, advance, prefill, vacant
from loopjax.generation.depth_batching import mixes_depths
from loopjax.generation.state import Decoder, Decoding
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batch_size import decoding_row_bytes, decoding_rows, free_bytes
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import bucket, length_bucket, mesh_of

SHORTEST_PREFILL = 16
SMALLEST_CACHE = 64
LESS_MEMORY = "Lower --loops, --max-new-tokens or the batch, or add --param-dtype bfloat16."
# Prompts that wait for a row take at most this share of the memory of the rows' caches.
WAITING_SHARE = 0.25
# The decoder is left for the host once this share of its rows has finished.
REFILL_SHARE = 1 / 16
# A stream is read no more often than this, since each visit to the host leaves the device idle.
STREAM_SECONDS = 0.05
# A call that was quick because a row finished says little of how many rounds fit that time.
MOST_GROWTH = 16
UNTIL_DONE = 2**30

# New tokens, and the depth of each.
Written = tuple[list[int], list[float]]
# Is given a prompt's index, its next token and whether that is the last. True ends the output.
Report = Callable[[int, int, bool], bool]
Prompts = Mapping[int, list[int]]
Seeds = UInt32[np.ndarray, "prompts 2"]


class NotFinite(UserError):
    """Decoding met logits that are not finite."""


def cache_capacity(model: LoopedTransformer, length: int) -> int:
    return min(length_bucket(max(length, SMALLEST_CACHE)), model.config.context)


def decode(
    decoder: Decoder,
    prompts: list[list[int]],
    seeds: Seeds,
    new: Sequence[int],
    batch_size: int | None,
    report: Report | None,
) -> Iterator[tuple[int, Written]]:
    """Each prompt's index and output, as it ends. `new` has the most tokens for each.

    The longest prompts go first. Far shorter ones follow in batches with smaller caches.
    """
    model, mesh = decoder.model, mesh_of(decoder.model)
    ends = [len(prompt) + count for prompt, count in zip(prompts, new, strict=True)]
    waiting = sorted(range(len(prompts)), key=lambda index: -ends[index])
    caches = [plan.max_loops for plan in decoder.cached_plans], decoder.probes
    while waiting:
        capacity, shards = cache_capacity(model, ends[waiting[0]]), row_shards(mesh)
        free = free_bytes(model, mesh)
        most = batch_size or decoding_rows(model.config, mesh, free, capacity, *caches)
        alike = sum(4 * ends[index] > capacity for index in waiting)
        count = 1 if most == 1 else len(waiting) if capacity <= SMALLEST_CACHE else max(most, alike)
        pool, waiting = {index: prompts[index] for index in waiting[:count]}, waiting[count:]
        rows = shards * min(bucket(-(-len(pool) // shards)), -(-most // shards))
        width = _width(model, pool)
        row_bytes = decoding_row_bytes(model.config, mesh, capacity, *caches, width)
        needed = rows // shards * row_bytes + held_bytes(model)
        require_memory(needed, mesh, f"decoding {rows} x {capacity:,} tokens", LESS_MEMORY)
        yield from _decode_pool(decoder, mesh, pool, seeds, new, rows, capacity, report)


def _width(model: LoopedTransformer, prompts: Prompts) -> int:
    longest = max(map(len, prompts.values()))
    return min(length_bucket(max(longest, SHORTEST_PREFILL)), model.config.context)


def _prefilled(
    decoder: Decoder, prompts: Prompts, seeds: Seeds, rows: int, capacity: int | None, for_rows: int
) -> Decoding:
    """Spare rows hold one token."""
    width = _width(decoder.model, prompts)
    padded, row_seeds = np.zeros((rows, width), np.int32), np.zeros((rows, 2), np.uint32)
    lengths = np.ones(rows, np.int32)
    for row, (index, prompt) in enumerate(prompts.items()):
        padded[row, : len(prompt)], lengths[row], row_seeds[row] = prompt, len(prompt), seeds[index]
    return prefill(decoder, padded, lengths, row_seeds, capacity or width, for_rows)


def _queue(
    decoder: Decoder, mesh: Mesh, pool: Prompts, seeds: Seeds, rows: int, capacity: int
) -> Iterator[tuple[int, Decoding, int]]:
    """Each prompt's index, and its place among those that were read together, ahead of need."""
    shards, items = row_shards(mesh), iter(pool.items())
    fitting = max(1, int(WAITING_SHARE * rows * capacity / _width(decoder.model, pool)) // shards)
    size = min(rows, shards << (fitting.bit_length() - 1))
    while together := dict(itertools.islice(items, size)):
        prefilled = _prefilled(decoder, together, seeds, size, None, rows)
        yield from ((index, prefilled, row) for row, index in enumerate(together))


def _decode_pool(
    decoder: Decoder,
    mesh: Mesh,
    pool: Prompts,
    seeds: Seeds,
    new: Sequence[int],
    rows: int,
    capacity: int,
    report: Report | None,
) -> Iterator[tuple[int, Written]]:
    held: dict[int, int] = {}  # Each busy row's prompt.
    queue, left = _queue(decoder, mesh, pool, seeds, rows, capacity), len(pool)
    with jax.set_mesh(mesh):
        if len(pool) <= rows and not mixes_depths(decoder, rows):
            state, held = _prefilled(decoder, pool, seeds, rows, capacity, 1), dict(enumerate(pool))
        else:
            state = vacant(decoder, rows, capacity)
    reported, rounds = dict.fromkeys(pool, 0), 1 if report else UNTIL_DONE
    while left:
        with jax.set_mesh(mesh):
            free = [row for row in range(rows) if row not in held]
            for row in free[: left - len(held)]:
                held[row], *place = next(queue)
                state = admit(state, row, *place)
            limits = np.zeros(rows, np.int32)
            limits[list(held)] = [len(pool[index]) + new[index] for index in held.values()]
            refills = len(held) < left
            busy = rows - max(1, int(REFILL_SHARE * rows)) if refills else 0
            began = time.perf_counter()
            state = advance(decoder, state, limits, rounds, busy)
        # Copies, since a view would keep the next call from reusing these buffers.
        tokens, lengths, stopped, _, depths, failed = map(np.array, state[:6])
        if failed.any():
            raise NotFinite(
                "The model's logits are not finite, so no token can be chosen. Its weights are "
                "damaged, or its state overflows: try fewer loops, or an earlier checkpoint."
            )
        # Hosts must make the same calls, and their clocks differ.
        if report and not mesh.is_multi_process:
            growth = min(STREAM_SECONDS / (time.perf_counter() - began), MOST_GROWTH)
            rounds = int(np.clip(rounds * growth, 1, capacity))
        for row, index in list(held.items()):
            output = tokens[row, len(pool[index]) : lengths[row]]
            finished = bool(stopped[row]) or len(output) >= new[index]
            for count in range(reported[index] + 1, len(output) + 1) if report else ():
                reported[index], is_last = count, finished and count == len(output)
                if report(index, int(output[count - 1]), is_last):  # type: ignore[misc]
                    output, finished = output[:count], True
                    break
            if finished:
                left -= 1
                own = depths[row, len(pool[index]) :][: len(output)].tolist()
                yield held.pop(row), (output.tolist(), own)
