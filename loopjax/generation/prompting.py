"""What `generate` is given, as the decoder takes it: a prompt's ids, and what ends an output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopjax.data.chat import FOR_PLAIN_TEXT, Message, is_chat
from loopjax.data.generation_config import end_tokens
from loopjax.errors import UserError, require
from loopjax.generation.language_model import tokenizer_of
from loopjax.model.transformer import LoopedTransformer

Prompt = str | Sequence[int] | Sequence[Message]


# Plain letters and digits, which no template changes.
_MARK = "7question4f1c9e2b"


def as_trained(model: LoopedTransformer, prompt: Any) -> Any:
    """Text becomes a user's message, if the model's template says that it answers nothing else."""
    tokenizer = model.tokenizer
    template = tokenizer.config.templates.get("default", "") if tokenizer else ""
    if not (isinstance(prompt, str) and prompt and FOR_PLAIN_TEXT in template):
        return prompt
    if model.config.visibility != "prefix":  # It has since been tuned, perhaps on plain text.
        return prompt
    # Text that has the template's closing is in that form already.
    closing = tokenizer.render_chat([{"role": "user", "content": _MARK}]).rpartition(_MARK)[2]
    return prompt if closing.strip() in prompt else [{"role": "user", "content": prompt}]


def prompt_ids(
    model: LoopedTransformer, prompt: Any, arguments: Mapping[str, Any] | None = None
) -> list[int]:
    """An empty text starts a new document. `arguments` are for the chat template."""
    require(
        not isinstance(prompt, Mapping),
        "A chat is one prompt, and prompts is a list: write [messages].",
    )
    prompt = as_trained(model, prompt)
    if isinstance(prompt, str) or is_chat(prompt):
        tokenizer, is_text = tokenizer_of(model), isinstance(prompt, str)
        text = prompt if is_text else tokenizer.render_chat(prompt, **(arguments or {}))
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
        "`generate` takes a list of prompts, such as [ids], and `submit` takes one.",
    )
    return tokens.tolist()


def stop_ids(model: LoopedTransformer, stop_tokens: Sequence[int] | None) -> list[int]:
    vocabulary = np.arange(model.config.vocab_size)
    if stop_tokens is None:
        stop_tokens = end_tokens(model.generation_config, model.tokenizer)
    else:
        require(
            np.isin(stop_tokens, vocabulary).all(),
            f"stop_tokens must be ids from 0 to {vocabulary[-1]}, not {stop_tokens!r:.60}.",
        )
    return vocabulary[np.isin(vocabulary, stop_tokens)].tolist()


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


def require_unicode(kind: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The {kind} {text!a:.60} is not valid Unicode.") from None
