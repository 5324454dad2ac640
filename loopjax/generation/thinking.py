"""The options for models that think before they answer, as lm-evaluation-harness names them."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from loopjax.data.replies import CLOSE
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import require

# These would change how a template is applied, and not what it is told.
_OUR_ARGUMENTS = (
    *("messages", "add_generation_prompt", "continue_final_message", "continue_last"),
    *("chat_template", "template", "tokenize"),
)


def template_arguments(
    enable_thinking: bool | None, chat_template_args: Mapping[str, Any] | None
) -> dict[str, Any]:
    require(
        isinstance(enable_thinking, bool | None),
        f"enable_thinking must be True or False, not {enable_thinking!r:.60}.",
    )
    require(
        isinstance(chat_template_args, Mapping | None),
        "chat_template_args must be a dict of template variables, such as "
        f'{{"reasoning_effort": "low"}}, but it is {chat_template_args!r:.60}.',
    )
    arguments = dict(chat_template_args or {})
    for name in arguments:
        require(name not in _OUR_ARGUMENTS, f"chat_template_args cannot set {name}. Leave it out.")
    if enable_thinking is not None:
        require(
            arguments.setdefault("enable_thinking", enable_thinking) == enable_thinking,
            "enable_thinking has another value in chat_template_args. Give it once.",
        )
    return arguments


def templates_of(tokenizer: Tokenizer) -> str:
    return "\n".join(tokenizer.config.templates.values())


def require_read(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> None:
    """Jinja takes any variable without a word, so a mistyped one would change nothing."""
    templates = templates_of(tokenizer)
    cause = (
        "the model's chat template does not read it"
        if templates
        else "the model has no chat template"
    )
    code = " ".join(re.findall(r"\{\{.*?\}\}|\{%.*?%\}", templates, re.DOTALL))
    names = set(re.findall(r"\w+", code))
    for name in arguments:
        require(name in names, f"{name} has no effect: {cause}. Leave it out.")


def end_of_thinking(tokenizer: Tokenizer, think_end_token: str | int | None) -> str | int | None:
    """Its text or its id. A command line gives an id as text."""
    end = think_end_token
    if end is None or (isinstance(end, str) and end and not end.isdecimal()):
        return end
    is_id = isinstance(end, Integral | str) and str(end).isdecimal() and int(end) < 2**31
    require(
        is_id and tokenizer.decode_verbatim([int(end)] * 2, special=True),
        f"think_end_token must be a text, such as '{CLOSE}', or the id of one of the model's "
        f"tokens, not {end!r:.60}.",
    )
    return int(end)
