"""Continues prompts: checks the call, batches the prompts, and drives the decoder."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, UInt32

from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import require
from loopjax.inference.arguments import (
    language_model,
    require_counts,
    require_unicode,
    scheduled_plan,
    tokenizer_of,
)
from loopjax.inference.batch_size import decoding_rows, free_bytes
from loopjax.inference.decoding import Decoder, advance, prefill
from loopjax.inference.depths import Generated
from loopjax.inference.placement import bucket, length_bucket, mesh_of, row_shards
from loopjax.inference.policy import with_policy
from loopjax.inference.sampling import Sampler
from loopjax.model.dtypes import with_dtypes
from loopjax.model.network import Network
from loopjax.model.plan import Plan
from loopjax.model.readouts import ReadoutLike, make_exit
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh

SHORTEST_PREFILL = 16
SMALLEST_CACHE = 64
LONGEST_CHARACTER = 4  # in tokens

Prompt = str | Sequence[int]
# New tokens, and the depth of each.
Written = tuple[list[int], list[float]]


@without_mesh()
def generate(
    model: Network,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 32,
    *,
    loops: int | None = None,
    schedule: Sequence[float] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_tokens: Sequence[int] | None = None,
    speculate: int | None = None,
    lookahead: int = 4,
    batch_size: int | None = None,
    on_output: Callable[[int, Any], bool | None] | None = None,
    readout: ReadoutLike | None = None,
    threshold: float | None = None,
    delay: int = 0,
    policy: str | os.PathLike | None = None,
    return_depths: bool = False,
    dtype: Any = None,
    param_dtype: Any = None,
) -> list[Any]:
    """What follows each prompt: new ids for a list of ids, new text for a string.

    Greedy unless `temperature`, `top_k` or `top_p` is given. An output ends with the first of
    `stop_tokens`, by default the tokenizer's end-of-text. `speculate` is the depth at which
    `lookahead` tokens are drafted for each full pass. `on_output(index, so_far)` is called as an
    output grows, and ends it by returning True. With a `readout`, each token leaves the loop
    `delay` loops after it reaches `threshold`; a `policy` file from `diagnose` gives those and
    `loops`. With `return_depths`, each output comes inside a `Generated`. `batch_size` follows the
    devices' memory unless it is given. `dtype` and `param_dtype` are as for `load`.
    """
    model = with_dtypes(language_model(model), dtype, param_dtype)
    require(not isinstance(prompts, str), "prompts is a list: write [text] for a single prompt.")
    require_counts(0, max_new_tokens=max_new_tokens, seed=seed)
    require_counts(1, lookahead=lookahead, batch_size=1 if batch_size is None else batch_size)
    given = (loops, readout, threshold, delay)
    loops, readout, threshold, delay = with_policy(policy, given, schedule)
    plan = _plan(model, loops, schedule)
    if exit := make_exit(readout, threshold, delay):
        model.check_readout(exit.readout)
    decoder = Decoder(
        model,
        plan,
        Sampler.checked(temperature, top_k, top_p),
        _stop_table(model, stop_tokens),
        _draft_plan(speculate, plan),
        0 if speculate is None else lookahead,
        exit,
    )
    prompts = list(prompts)
    ids = [prompt_ids(model, prompt) for prompt in prompts]
    for index, tokens in enumerate(ids):
        name = f"Prompt {index}" if len(ids) > 1 else "The prompt"
        _require_room(name, len(tokens), max_new_tokens, model.config.context)
        model.check({"inputs": np.array([tokens])}, plan.max_loops)

    def output(index: int, new: list[int], finished: bool) -> str | list[int]:
        if not isinstance(prompts[index], str):
            return new
        text = new_text(tokenizer_of(model), ids[index], new)
        return text if finished else text.rstrip("\N{REPLACEMENT CHARACTER}")

    def report(index: int, new: list[int], finished: bool) -> bool:
        return on_output is not None and on_output(index, output(index, new, finished)) is True

    seeds = _seeds(ids, seed)
    results: dict[int, Written] = {}
    by_length = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    while (done := len(results)) < len(ids):
        size = batch_size or _default_rows(decoder, len(ids[by_length[done]]) + max_new_tokens)
        batch = {index: ids[index] for index in by_length[done : done + size]}
        streaming = report if on_output else None
        results |= _decode(decoder, batch, seeds, max_new_tokens, size, streaming)

    def result(index: int) -> Any:
        new, depths = results[index]
        if not return_depths:
            return output(index, new, True)
        pieces = _pieces(model.tokenizer, ids[index], new)
        return Generated(output(index, new, True), pieces, depths, plan.max_loops)

    return [result(index) for index in range(len(ids))]


def prompt_ids(model: LoopedTransformer, prompt: Prompt) -> list[int]:
    """An empty text starts a new document, from the end-of-text token."""
    if isinstance(prompt, str):
        tokenizer = tokenizer_of(model)
        require_unicode("prompt", prompt)
        start = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
        prompt = tokenizer.encode(prompt) or start
    tokens = np.asarray(prompt)
    require(tokens.size, "A prompt is empty. Give it at least one token.")
    require(
        tokens.ndim == 1 and np.issubdtype(tokens.dtype, np.integer),
        f"A prompt is a string or a list of token ids, not {prompt!r:.60}. "
        "For a single prompt, write [ids].",
    )
    return tokens.tolist()


def new_text(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decoded with the prompt, as some tokenizers drop a space at the start of a text."""
    return tokenizer.decode(prompt + new)[len(tokenizer.decode(prompt)) :]


def _pieces(tokenizer: Tokenizer | None, prompt: list[int], new: list[int]) -> list[str]:
    """Each token's text. A character that several tokens spell goes to the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in new]
    whole, opening = new_text(tokenizer, prompt, new), prompt[-LONGEST_CHARACTER:]
    parts = (new_text(tokenizer, opening, new[:count]) for count in range(1, len(new)))
    ends = [len(part.rstrip("\N{REPLACEMENT CHARACTER}")) for part in parts]
    cuts = itertools.accumulate([0, *ends, len(whole)], max)
    return [whole[start:end] for start, end in itertools.pairwise(cuts)][: len(new)]


def cache_capacity(model: LoopedTransformer, length: int) -> int:
    return min(length_bucket(max(length, SMALLEST_CACHE)), model.config.context)


def _default_rows(decoder: Decoder, length: int) -> int:
    model, mesh = decoder.model, mesh_of(decoder.model)
    plans = [decoder.plan, None if model.shares_prefix else decoder.draft_plan]
    depths = [plan.max_loops for plan in plans if plan]
    free, capacity = free_bytes(model, mesh), cache_capacity(model, length)
    return decoding_rows(model.config, mesh, free, capacity, depths)


def _decode(
    decoder: Decoder,
    prompts: dict[int, list[int]],
    seeds: UInt32[np.ndarray, "prompts 2"],
    max_new_tokens: int,
    most_rows: int,
    report: Callable[[int, list[int], bool], bool] | None,
) -> dict[int, Written]:
    """One batch, in one call of the compiled loop, or in a call a round if it has to report."""
    mesh, context = mesh_of(decoder.model), decoder.model.config.context
    shards, longest = row_shards(mesh), max(map(len, prompts.values()))
    rows = shards * min(bucket(-(-len(prompts) // shards)), -(-most_rows // shards))
    width = min(length_bucket(max(longest, SHORTEST_PREFILL)), context)
    capacity = cache_capacity(decoder.model, longest + max_new_tokens)

    # Spare rows hold one token and have a limit of 0, so they are finished from the start.
    padded, row_seeds = np.zeros((rows, width), np.int32), np.zeros((rows, 2), np.uint32)
    starts, limits = np.ones(rows, np.int32), np.zeros(rows, np.int32)
    for row, (index, prompt) in enumerate(prompts.items()):
        padded[row, : len(prompt)], row_seeds[row] = prompt, seeds[index]
        starts[row], limits[row] = len(prompt), len(prompt) + max_new_tokens

    with jax.set_mesh(mesh):
        state = prefill(decoder, padded, starts, row_seeds, capacity)
    outputs: dict[int, list[int]] = {index: [] for index in prompts}
    running = starts < limits
    while running.any():
        with jax.set_mesh(mesh):
            state = advance(decoder, state, limits.copy(), 1 if report else max_new_tokens)
        # Copies, since a view would keep the next call from reusing these buffers.
        tokens, lengths, stopped = map(np.array, (state.tokens, state.lengths, state.stopped))
        for row, index in enumerate(prompts):
            if running[row]:
                outputs[index] = tokens[row, starts[row] : lengths[row]].tolist()
                finished = stopped[row] or lengths[row] >= limits[row]
                if (report and report(index, list(outputs[index]), finished)) or finished:
                    running[row], limits[row] = False, 0
    depths = np.asarray(state.depths)
    return {
        index: (new, depths[row, starts[row] :][: len(new)].tolist())
        for row, (index, new) in enumerate(outputs.items())
    }


def _seeds(prompts: list[list[int]], seed: int) -> UInt32[np.ndarray, "prompts 2"]:
    """From a prompt's tokens and not its place in the batch. Copies of a prompt count apart."""
    copies: Counter[tuple[int, ...]] = Counter()
    digests = []
    for prompt in map(tuple, prompts):
        identity = repr((int(seed), copies[prompt], prompt)).encode()
        digests.append(hashlib.blake2b(identity, digest_size=8).digest())
        copies[prompt] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def _plan(model: LoopedTransformer, loops: int | None, schedule: Sequence[float] | None) -> Plan:
    if schedule is None:
        return Plan.fixed(model.loops if loops is None else loops)
    return scheduled_plan(model, loops, schedule)


def _draft_plan(speculate: int | None, plan: Plan) -> Plan | None:
    if speculate is None:
        return None
    require_counts(1, speculate=speculate)
    require(
        speculate < plan.max_loops,
        f"speculate={speculate} is the draft's depth, and must be less than the "
        f"{plan.max_loops} loop(s) that verify it. Lower it, raise loops, or leave it out.",
    )
    return Plan.fixed(speculate)


def _stop_table(
    model: LoopedTransformer, stop_tokens: Sequence[int] | None
) -> Bool[np.ndarray, " vocab"]:
    vocabulary = np.arange(model.config.vocab_size)
    if stop_tokens is None:
        return vocabulary == (model.tokenizer and model.tokenizer.end_of_text)
    require(
        np.isin(stop_tokens, vocabulary).all(),
        f"stop_tokens must be ids from 0 to {vocabulary[-1]}, not {stop_tokens!r:.60}.",
    )
    return np.isin(vocabulary, stop_tokens)


def _require_room(name: str, length: int, new: int, context: int) -> None:
    remedy = f", or ask for at most {context - length} new tokens" if length < context else ""
    require(
        length + new <= context,
        f"{name} has {length} tokens, and with {new} new ones would pass the model's context "
        f"limit of {context}. Shorten it{remedy}.",
    )
