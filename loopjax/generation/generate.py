"""Continues prompts: checks the call, and turns prompts into tokens and outputs into text."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32
from tqdm import tqdm

from loopjax.data.arrow import plain
from loopjax.data.chat import is_chat
from loopjax.data.tokenizer_files import as_list
from loopjax.device_memory import explaining_memory
from loopjax.errors import require
from loopjax.generation.batching import LESS_MEMORY, decode
from loopjax.generation.language_model import language_model, tokenizer_of
from loopjax.generation.outputs import Outputs
from loopjax.generation.policy import asked_plan, with_policy
from loopjax.generation.prompting import Prompt, as_trained, prompt_ids, stop_strings, stop_table
from loopjax.generation.rules import rules_of
from loopjax.generation.sampling import Sampler
from loopjax.generation.settings import (
    SettingsLike,
    require_given_once,
    settings_for,
    usual_new_tokens,
)
from loopjax.generation.state import Decoder
from loopjax.generation.thinking import end_of_thinking, require_read, template_arguments
from loopjax.halting.readouts import ReadoutLike, make_exit
from loopjax.limits import require_counts
from loopjax.model.dtypes import with_dtypes
from loopjax.model.network import Network
from loopjax.model.readout_scores import own_exit
from loopjax.model.weights_mesh import without_mesh
from loopjax.recurrence.plan import Plan

USUAL_LOOKAHEAD = 4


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
    return_depths: bool = False,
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
        speculate, lookahead: The depth of a draft, and the tokens drafted for each full pass, by
            default 4.
        batch_size: Prompts at a time. By default it follows the devices' memory.
        on_output: Is called with `(index, so_far)` as an output grows, and ends it with True.
        readout, threshold, delay: Each token leaves the loop `delay` loops after the readout, such
            as "entropy", reaches the threshold, and after `loops` at the most.
        policy: A file from `diagnose`, which gives those three and `loops`.
        return_depths: Whether each output comes inside a `Generated`, with each token's depth.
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
    sampler = Sampler.checked(temperature, top_k, top_p)
    fields = settings_for(model, generation_config, samples=sampler.temperature is not None)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    require_given_once(generation_config, max_new_tokens=max_new_tokens, **sampling)
    if sampler.temperature is not None or "do_sample" in fields:
        require(temperature != 0, "do_sample has no effect at temperature 0. Leave out one.")
        sampler = Sampler.filled_in(fields, **sampling)
    require(
        seed is None or sampler.temperature is not None,
        "seed has no effect on greedy decoding. Give a temperature above 0, or leave it out.",
    )
    require(
        lookahead is None or speculate is not None,
        "lookahead has no effect without speculate. Give a draft's depth, or leave it out.",
    )
    seed = 0 if seed is None else seed
    lookahead = USUAL_LOOKAHEAD if lookahead is None else lookahead
    require_counts(0, max_new_tokens=0 if max_new_tokens is None else max_new_tokens, seed=seed)
    require_counts(1, lookahead=lookahead, batch_size=1 if batch_size is None else batch_size)
    given = (loops, readout, threshold, delay)
    loops, readout, threshold, delay = with_policy(policy, given, schedule)
    plan = asked_plan(model, loops, schedule)
    if exit := make_exit(readout, threshold, delay):
        model.check_readout(exit.readout)
    is_stop = stop_table(model, stop_tokens)
    decoder = Decoder(
        model,
        plan,
        sampler,
        is_stop,
        _draft_plan(speculate, plan),
        0 if speculate is None else lookahead,
        exit or own_exit(model.config),
        rules_of(fields, is_stop),
    )
    # pandas gives a chat as an array of messages.
    prompts = [plain(x) if isinstance(x, np.ndarray) and x.dtype == object else x for x in prompts]
    if arguments := template_arguments(enable_thinking, chat_template_args):
        require(
            all(is_chat(as_trained(model, prompt)) for prompt in prompts),
            f"{next(iter(arguments))} is for the chat template, so it has no effect on a prompt "
            "that is no chat. Give a list of messages (--chat), or leave it out.",
        )
        require_read(tokenizer_of(model), arguments)
    ids = [prompt_ids(model, prompt, arguments) for prompt in prompts]
    context = model.config.context
    if max_new_tokens is None:
        new = [usual_new_tokens(fields, len(tokens), context) for tokens in ids]
    else:
        new = [max_new_tokens] * len(ids)
    for index, tokens in enumerate(ids):
        name = f"Prompt {index}" if len(ids) > 1 else "The prompt"
        _require_room(name, len(tokens), new[index], context)
        model.check({"inputs": np.array([tokens])}, plan.max_loops)

    if think_end_token is not None:
        think_end_token = end_of_thinking(tokenizer_of(model), think_end_token)
    stops = stop_strings(model, stop), as_list(fields.get("stop_strings"))
    outputs = Outputs(model, prompts, ids, *stops, think_end_token, on_output)
    report = outputs.report if outputs.are_followed else None
    ended = decode(decoder, ids, _seeds(ids, seed), new, batch_size, report)
    quiet = True if on_output or len(ids) == 1 else None  # None: unless there is a terminal.
    bar = tqdm(ended, "Writing", len(ids), leave=False, disable=quiet, unit="prompt", delay=1)
    results = {
        index: outputs.with_depths(index, tokens, depths, plan.max_loops)
        if return_depths
        else outputs.plain(index, tokens)
        for index, (tokens, depths) in bar
    }
    return [results[index] for index in range(len(ids))]


def _seeds(prompts: list[list[int]], seed: int) -> UInt32[np.ndarray, "prompts 2"]:
    """From a prompt's tokens and not its place in the batch. Copies of a prompt count apart."""
    copies: Counter[tuple[int, ...]] = Counter()
    digests = []
    for prompt in map(tuple, prompts):
        identity = repr((int(seed), copies[prompt], prompt)).encode()
        digests.append(hashlib.blake2b(identity, digest_size=8).digest())
        copies[prompt] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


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


def _require_room(name: str, length: int, new: int, context: int) -> None:
    remedy = f", or ask for at most {context - length} new tokens" if length < context else ""
    require(
        length + new <= context,
        f"{name} has {length} tokens, and with {new} new ones would pass the model's context "
        f"limit of {context}. Shorten it{remedy}.",
    )
