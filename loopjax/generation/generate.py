"""Continues a list of prompts, with engines of the sizes that they need."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree
from tqdm import tqdm

from loopjax.device_memory import explaining_memory
from loopjax.errors import UserError, require
from loopjax.generation.batching import SMALLEST_CACHE, cache_capacity
from loopjax.generation.depth import Depth
from loopjax.generation.draft_lengths import DraftLengths
from loopjax.generation.engine import LESS_MEMORY, STREAM_SECONDS, Engine
from loopjax.generation.hooks import first_states
from loopjax.generation.language_model import language_model
from loopjax.generation.options import checked_options
from loopjax.generation.policy import with_policy
from loopjax.generation.prompting import Prompt
from loopjax.generation.request import Request
from loopjax.generation.settings import SettingsLike
from loopjax.halting.readouts import ReadoutLike
from loopjax.limits import require_counts
from loopjax.model.dtypes import with_dtypes
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import bucket, mesh_of
from loopjax.recurrence.loop import Edit, Observer


class NotFinite(UserError):
    """Decoding met logits that are not finite."""


@without_mesh()
@explaining_memory(LESS_MEMORY)
def generate(
    model: Network,
    prompts: Sequence[Prompt] | np.ndarray,
    max_new_tokens: int | None = None,
    *,
    loops: int | None = None,
    schedule: Sequence[float] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    speculate: int | None = None,
    lookahead: int | None = None,
    batch_size: int | None = None,
    on_output: Callable[[int, Any], bool | None] | None = None,
    readout: ReadoutLike | None = None,
    threshold: float | None = None,
    delay: int | None = None,
    policy: str | os.PathLike | None = None,
    contrast: float | None = None,
    return_depths: bool = False,
    return_log_probs: bool = False,
    edit: Edit | None = None,
    observe: Observer | None = None,
    state: PyTree = None,
    warm_start: bool = False,
    dtype: Any = None,
    param_dtype: Any = None,
    stop: str | Sequence[str] | None = None,
    enable_thinking: bool | None = None,
    think_end_token: str | int | None = None,
    chat_template_args: Mapping[str, Any] | None = None,
    generation_config: SettingsLike = True,
) -> list[Any]:
    """Continues each prompt, greedily unless `temperature`, `top_k` or `top_p` is given.

    Args:
        model: A language model.
        prompts: Each is a string, a list of ids, or a chat such as
            `[{"role": "user", "content": "Hello"}]`.
        max_new_tokens: The most that are added to each: by default what the model's
            generation_config.json says, or else 32, within its context.
        loops, schedule: The depth, by default the trained one, or step sizes that sum to 1.
        temperature, top_k, top_p, seed: How tokens are sampled. That file fills in those of the
            first three that a sampled call leaves unset. The seed is 0 by default.
        stop_tokens: An output ends with the first of these, by default the model's end tokens.
        stop: Or it ends before the first of these strings.
        speculate, lookahead: The depth of a draft, and the most tokens drafted for each full
            pass, by default 16. Fewer or none are drafted where that proves faster.
        batch_size: Prompts at a time. By default it follows the devices' memory.
        on_output: Is called with `(index, so_far)` as an output grows, and ends it with True.
        readout, threshold, delay: Each token leaves the loop `delay` loops after the readout, such
            as "entropy", reaches the threshold, and after `loops` at the most.
        policy: A file from `diagnose`, which gives those three and `loops`.
        contrast: Tokens are chosen from z + contrast * (z - z1), where z are the logits after the
            last loop and z1 those after the first. 0 changes nothing.
        return_depths, return_log_probs: With either, each output comes inside a `Generated`. That
            has each token's `depths`, its `log_probs` under the model's own softmax, and its
            `sampling_log_probs` under the distribution that it was drawn from.
        edit: Changes the state of every token, the prompt's too, after each iteration. It is given
            one token's state, without axes of batch and length, and `at.position` says which.
        observe: Is called likewise. Each output comes inside a `Generated`, whose `observed` has
            the last carry of each position that chose a new token.
        state: Where each token's loop starts, as [prompts or 1, 1, ...].
        warm_start: Whether each new token starts from the last state of the token before it.
        dtype, param_dtype: As for `load`.
        enable_thinking, chat_template_args: Variables for the chat template.
        think_end_token: A text, such as "</think>", or an id. An output is what follows it, and
            stop strings count only from there.
        generation_config: False decodes without the model's generation_config.json, but for its end
            tokens. A mapping replaces some of its fields, as in `{"repetition_penalty": 1.0}`.

    Returns:
        For each prompt, the new text, or the new ids if it was a list of ids.
    """
    model = with_dtypes(language_model(model), dtype, param_dtype)
    require(not isinstance(prompts, str), "prompts is a list: write [text] for a single prompt.")
    loops, readout, *rule = with_policy(policy, (loops, readout, threshold, delay), schedule)
    depth = Depth.checked(model, loops, schedule, readout, *rule)
    options = checked_options(
        model,
        generation_config,
        depth,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop_tokens=stop_tokens,
        stop=stop,
        enable_thinking=enable_thinking,
        think_end_token=think_end_token,
        chat_template_args=chat_template_args,
        warm_start=warm_start,
        contrast=contrast,
    )
    require_counts(1, batch_size=1 if batch_size is None else batch_size)

    prompts, places, copies = list(prompts), dict[Request, int](), Counter[tuple[int, ...]]()
    for index, first in enumerate(first_states(model, state, len(prompts))):
        request = Request(model, prompts[index], options, first)
        name = f"Prompt {index}" if len(prompts) > 1 else "The prompt"
        request.check(model, name, model.config.context, "the model's context limit")
        request.sample = copies[tuple(request.prompt)]
        copies[tuple(request.prompt)] += 1
        if on_output is not None:
            request.on_output = functools.partial(on_output, index)
        places[request] = index

    make_engine = functools.partial(
        Engine,
        model,
        max_loops=depth.loops,
        readouts=[] if readout is None else [readout],
        contrasts=bool(options.contrast),
        speculate=speculate,
        lookahead=lookahead,
        edit=edit,
        observe=observe,
        generation_config=generation_config,
    )
    ended = _by_length(model, make_engine, list(places), batch_size)
    quiet = True if on_output or len(prompts) == 1 else None  # None: unless there is a terminal.
    bar = tqdm(ended, "Writing", len(prompts), leave=False, disable=quiet, unit="prompt", delay=1)
    in_detail = return_depths or return_log_probs or observe is not None
    results = {places.pop(each): each.result() if in_detail else each.output for each in bar}
    return [results[index] for index in range(len(prompts))]


def _by_length(
    model: LoopedTransformer,
    make_engine: Callable[..., Engine],
    requests: list[Request],
    batch_size: int | None,
) -> Iterator[Request]:
    """The longest go first. Far shorter ones follow in engines with smaller caches."""
    requests.sort(key=lambda request: -request.limit)
    shards, learnt = row_shards(mesh_of(model)), dict[int, DraftLengths | None]()
    while requests:
        capacity = cache_capacity(model, requests[0].limit)
        most = batch_size or len(requests)
        if batch_size is None and most > 1:
            most = make_engine(max_length=capacity).batch_size
        alike = sum(4 * request.limit > capacity for request in requests)
        count = len(requests) if capacity <= SMALLEST_CACHE else max(most, alike)
        count = 1 if most == 1 else count  # Its prompt is then read straight into its row.
        pool, requests = requests[:count], requests[count:]
        rows = min(most, shards * bucket(-(-len(pool) // shards)))
        engine = make_engine(max_length=capacity, batch_size=rows)
        engine.draft_lengths = learnt.setdefault(rows, engine.draft_lengths)
        yield from _as_they_end(engine, pool)


def _as_they_end(engine: Engine, requests: list[Request]) -> Iterator[Request]:
    seconds = STREAM_SECONDS if requests[0].is_followed else None
    for request in requests:
        engine.enqueue(request)
    while engine.unfinished:
        for request in engine.step(seconds):
            if request.finish_reason == "not_finite":
                raise NotFinite(
                    "The model's logits are not finite, so no token can be chosen. Its weights are "
                    "damaged, or its state overflows: try fewer loops, or an earlier checkpoint."
                )
            if request.finished:
                yield request
