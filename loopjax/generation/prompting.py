"""What `generate` is given, as the decoder takes it: a prompt's ids, and what ends an output."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from loopjax.data.chat import Message, is_chat
from loopjax.errors import require
from loopjax.generation.arguments import require_unicode, tokenizer_of
from loopjax.model.transformer import LoopedTransformer

Prompt = str | Sequence[int] | Sequence[Message]

# Fields of generation_config.json that change what transformers writes, at values that do not.
_NEUTRAL = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), None),
}

log = logging.getLogger("loopjax")


def prompt_ids(model: LoopedTransformer, prompt: Any) -> list[int]:
    """An empty text starts a new document."""
    require(not isinstance(prompt, Mapping), "A chat is one prompt: write [messages].")
    if isinstance(prompt, str) or is_chat(prompt):
        tokenizer, is_text = tokenizer_of(model), isinstance(prompt, str)
        text = prompt if is_text else tokenizer.render_chat(prompt)
        require_unicode("prompt", text)
        # A template writes the start token itself, if the model wants one.
        [prompt] = tokenizer.encode_prompts([text], start=is_text)
        if not len(prompt) and tokenizer.first_token is not None:
            prompt = [tokenizer.first_token]
    tokens = np.asarray(prompt)
    require(tokens.size, "A prompt is empty. Give it at least one token.")
    require(
        tokens.ndim == 1 and np.issubdtype(tokens.dtype, np.integer),
        f"A prompt is a string, a list of messages or a list of token ids, not {prompt!r:.60}. "
        "For a single prompt, write [ids].",
    )
    return tokens.tolist()


def stop_table(
    model: LoopedTransformer, stop_tokens: Sequence[int] | None
) -> Bool[np.ndarray, " vocab"]:
    vocabulary = np.arange(model.config.vocab_size)
    if stop_tokens is None:
        return np.isin(vocabulary, model.tokenizer.end_tokens if model.tokenizer else [])
    require(
        np.isin(stop_tokens, vocabulary).all(),
        f"stop_tokens must be ids from 0 to {vocabulary[-1]}, not {stop_tokens!r:.60}.",
    )
    return np.isin(vocabulary, stop_tokens)


def stop_strings(model: LoopedTransformer, stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple | set) else [stop]
    require(
        all(isinstance(text, str) and text for text in stops),
        f"stop must be a string or a list of strings, none of them empty, not {stop!r:.60}. "
        "Token ids go in stop_tokens.",
    )
    if stops:
        tokenizer_of(model)
    return list(map(str, stops))


def note_defaults(model: LoopedTransformer) -> None:
    """Only the call chooses how to decode, so a folder's own advice is pointed out."""
    advice = (model.tokenizer and model.tokenizer.config.generation) or {}
    names = [name for name, value in _NEUTRAL.items() if advice.get(name) not in (None, value, [])]
    if "do_sample" in names:
        names += [name for name in ("temperature", "top_k", "top_p") if name in advice]
    if names:
        _note_once(", ".join(f"{name}={advice[name]!a:.40}" for name in names))


@functools.cache
def _note_once(advice: str) -> None:
    log.info("The model's generation_config.json has %s, which loopjax does not apply.", advice)
