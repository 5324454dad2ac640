"""An example as tokens, in the model's own template, with its answers marked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from loopjax.data.chat import Message
from loopjax.data.examples import ASSISTANT, Example
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require

Ids = Int[np.ndarray, " tokens"]


class Marked(NamedTuple):
    ids: Ids
    is_answer: Bool[np.ndarray, " tokens"]


def has_template(tokenizer: Tokenizer, example: Example) -> bool:
    require(
        tokenizer.config.templates or not example.is_chat,
        f"{example.place} is a chat, and the model has no chat template. Use a model that has one, "
        "put a chat_template.jinja in its folder, or give `prompt` and `answer` instead.",
    )
    return bool(tokenizer.config.templates)


def chat_ids(tokenizer: Tokenizer, messages: Sequence[Message], place: str, asks: bool) -> Ids:
    """If it `asks`, it ends with the opening of the assistant's turn."""
    try:
        text = tokenizer.render_chat(messages, add_generation_prompt=asks)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    return tokenizer.encode_prompts([text], start=False)[0].astype(np.int32)


def marked(tokenizer: Tokenizer, example: Example) -> Iterator[Marked]:
    """One sequence, or several if the template rewrites earlier turns as a chat goes on."""
    if not has_template(tokenizer, example):
        yield _plain(tokenizer, *(message["content"] for message in example.messages))
        return
    so_far = Marked(np.zeros(0, np.int32), np.zeros(0, bool))
    for turn, message in enumerate(example.messages):
        if not turn or message["role"] != ASSISTANT:
            continue
        asked = chat_ids(tokenizer, example.messages[:turn], example.place, asks=True)
        ids = chat_ids(tokenizer, example.messages[: turn + 1], example.place, asks=False)
        is_answer = np.arange(len(ids)) >= _shared_length(asked, ids)
        if (known := len(so_far.ids)) == _shared_length(so_far.ids, ids):
            is_answer[:known] = so_far.is_answer
        else:
            yield so_far
        so_far = Marked(ids, is_answer)
    yield so_far


def _plain(tokenizer: Tokenizer, prompt: str, answer: str) -> Marked:
    """The prompt has the tokens that `generate` gives it, and the answer ends the output."""
    [opening] = tokenizer.encode_prompts([prompt])
    [reply] = tokenizer.encode_prompts([answer], start=False)
    ends = tokenizer.end_tokens
    end = [tokenizer.end_of_text] if tokenizer.end_of_text in ends else ends[:1]
    ids = np.array([*opening.tolist(), *reply.tolist(), *end], np.int32)
    return Marked(ids, np.arange(len(ids)) >= len(opening))


def _shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.logical_and.accumulate(first[:length] == second[:length]).sum())
